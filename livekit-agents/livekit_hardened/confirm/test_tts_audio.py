"""The text and audio that pass through a `tts.FallbackAdapter`."""

import pytest
from livekit.agents import APIConnectionError, tts
from livekit.plugins.faults import TTS

from livekit_hardened.confirm.support import audio_of, ends_within, seconds_per_request, settle


@pytest.mark.regression
async def test_the_backup_speaks_text_that_was_already_flushed(faults):
    backup = TTS(faults, name="backup")
    adapter = tts.FallbackAdapter([TTS(faults, name="primary"), backup], max_retry_per_tts=0)
    faults.fail("primary.stream")
    async with adapter.stream() as stream:
        stream.push_text("one ")
        stream.push_text("two")
        stream.flush()
        await ends_within(1, anext(stream))
    assert list(backup.requests) == [("stream", "one two")]


@pytest.mark.regression
@pytest.mark.parametrize("sample_rate", [24000, 48000])
async def test_a_retrys_audio_can_be_told_from_the_failed_attempts(faults, sample_rate):
    async def cut():
        await settle(0.5)
        raise APIConnectionError

    heard = []
    provider = TTS(faults)
    for source in (provider, tts.FallbackAdapter([provider], sample_rate=sample_rate)):
        faults.call("tts.disconnect", cut, times=1)
        heard.append(
            seconds_per_request(await audio_of(source, "synthesize", "one two three four"))
        )
    assert heard[1] == pytest.approx(heard[0], abs=0.025)
    assert heard[0] == pytest.approx([0.4, 0.4], abs=0.15)
