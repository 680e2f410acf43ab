"""An `stt.FallbackAdapter` whose providers go silent or fail."""

import pytest
from livekit.agents import APIError, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from livekit_hardened.confirm.caller_line import Line, dies_after
from livekit_hardened.confirm.support import availability, ends_within, now, settle


@pytest.mark.regression
async def test_words_spoken_while_the_primary_fails_to_connect_are_not_lost(faults, caplog):
    faults.call("primary.connect", dies_after(2))
    line = Line(faults)
    await line.talk(10)
    await settle(3)
    assert line.transcripts == line.sent
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.regression
async def test_words_spoken_during_a_failover_are_not_lost(faults, caplog):
    line = Line(faults)
    await line.talk(10)
    faults.delay("primary.close", 3)
    faults.fail("primary.frame", times=1)
    line.stream.push_frame(tone(level=0))
    await line.talk(50)
    assert line.transcripts == line.sent
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.regression
async def test_a_stream_that_reads_nothing_is_replaced_within_its_timeout(faults):
    faults.swallow_cancellation("primary.connect")
    line = Line(faults)
    await line.talk(104)
    assert line.transcripts == line.sent


def two_providers(faults):
    providers = [fakes.STT(faults, name=name) for name in ("primary", "backup")]
    adapter = stt.FallbackAdapter(providers, max_retry_per_stt=0)
    return adapter, availability(adapter, "stt")


async def transcribe(adapter):
    return (await adapter.recognize(fakes.speech("hello"))).alternatives[0].text


@pytest.mark.regression
@pytest.mark.parametrize("fault", ["go_silent", "swallow_cancellation"])
async def test_a_silent_recognizer_is_replaced_within_its_timeout(faults, fault):
    adapter, changes = two_providers(faults)
    getattr(faults, fault)("primary.recognize")
    assert await ends_within(10.4, transcribe(adapter)) == "hello"
    assert now() >= 10
    assert changes == []  # it may only be slow


@pytest.mark.regression
async def test_a_recognizer_that_answers_is_no_longer_reported_as_down(faults):
    adapter, changes = two_providers(faults)
    faults.fail("primary.recognize")
    faults.fail("backup.recognize")
    with pytest.raises(APIError):
        await transcribe(adapter)
    await settle()
    faults.recover("backup.recognize")
    assert await transcribe(adapter) == "hello"
    assert changes == [("primary", False), ("backup", False), ("backup", True)]
