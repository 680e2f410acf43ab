"""A caller's audio across the failovers of one stream."""

import random

import pytest
from livekit.agents import APIConnectionError, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from livekit_hardened.confirm.caller_line import Line, dies_after
from support import ends_within, now, other_tasks, our_logs, reached, settle

regression = pytest.mark.regression
DOWN, UP = ("primary", False), ("primary", True)


@regression
async def test_stream_raises_at_once(faults):
    faults.fail("primary.open")
    line = Line(faults)
    await line.talk(3)
    assert line.transcripts == line.sent
    line.reading.cancel()


async def test_a_pause_in_reading_is_timed_from_the_audio_and_not_from_before_a_mute(faults):
    faults.delay("primary.connect", 17)
    line = Line(faults)
    await settle(9.9)
    await line.talk(1, pause=10)
    assert (line.transcripts, line.changes) == (["0"], [])


async def test_a_provider_that_works_through_a_backlog_is_not_silent(faults):
    faults.delay("primary.frame", 2)
    line = Line(faults)
    for _ in range(30):
        line.stream.push_frame(tone(level=0))
    await line.talk(1, pause=70)
    assert (line.transcripts, line.changes) == (["0"], [])


async def test_a_quiet_caller_is_not_silence(faults):
    line = Line(faults)
    await line.keep_quiet(100)
    await settle(100)  # muted: no frames at all
    await line.talk(1)
    assert (line.transcripts, line.changes, faults.opened["backup"]) == (["0"], [], 0)


@regression
async def test_an_utterance_that_was_read_but_not_transcribed_is_replayed(faults):
    batch = fakes.STT(faults, name="primary", streaming=False)
    providers = [batch, fakes.STT(faults, name="backup")]
    line = Line(faults, stt.FallbackAdapter(providers, vad=fakes.VAD(faults), max_retry_per_stt=0))
    for fault in (faults.recover, faults.go_silent):
        fault("primary.recognize")
        await line.talk(1)
        await line.keep_quiet(12)
    assert line.transcripts == line.sent


@regression
async def test_words_spoken_while_earlier_ones_are_recognized_are_replayed(faults):
    providers = [fakes.STT(faults, name="primary", streaming=False), fakes.STT(faults)]
    line = Line(faults, stt.FallbackAdapter(providers, vad=fakes.VAD(faults), max_retry_per_stt=0))
    outcomes = [settle(2.5), dies_after(1)()]
    faults.call("primary.recognize", lambda: outcomes.pop(0), times=2)
    for _ in range(2):
        await line.talk(1)
        await line.keep_quiet(1)
    await line.keep_quiet(3)
    assert line.transcripts == line.sent


async def test_a_provider_that_is_listed_twice_is_tried_twice(faults):
    faults.fail("stt.connect", times=1)
    line = Line(faults, stt.FallbackAdapter([fakes.STT(faults)] * 2, max_retry_per_stt=0))
    await settle()
    await line.talk(3)
    assert line.transcripts == line.sent


async def test_a_last_resort_that_fails_at_once_is_tried_once(faults):
    faults.fail("primary.connect", times=1)
    line = Line(faults)
    await line.keep_quiet(15)
    faults.fail("primary.open", times=50)
    faults.fail("backup.frame")
    await line.keep_quiet(1)
    assert line.reading.done()
    assert faults.visits("primary.open") == 3


@regression
async def test_a_provider_that_serves_one_call_is_available_again_after_failing_another(faults):
    first = Line(faults)
    await first.talk(1)
    faults.fail("primary.connect")
    Line(faults, first.adapter)
    await first.talk(3)
    assert first.changes == [DOWN, UP]


@regression
async def test_the_end_of_input_reaches_the_backup(faults):
    faults.call("primary.connect", dies_after(2))
    line = Line(faults)
    await line.talk(3)
    line.stream.end_input()
    await ends_within(5, line.reading)
    assert line.transcripts == line.sent
    assert (other_tasks(), faults.still_open) == (set(), [])


async def test_the_buffer_is_bounded_and_logs_its_overflow_once(faults, caplog):
    faults.call("primary.connect", dies_after(5), times=1)
    line = Line(faults)
    await line.talk(700, pause=0.001)
    await settle(6)
    assert line.transcripts == line.sent[-600:]
    assert len([r for r in our_logs(caplog) if "more than 60 s" in r.getMessage()]) == 1


@regression
async def test_a_probe_ends_with_its_stream(faults):
    faults.fail("primary.connect", times=1)
    line = Line(faults)
    await reached(faults, "primary.connect", times=2)
    await line.hang_up()
    assert (faults.still_open, other_tasks()) == ([], set())

    second = Line(faults, line.adapter)
    await second.talk(3)
    assert second.changes == [UP]


@regression
@pytest.mark.parametrize("caller", ["talks", "is quiet"])
async def test_a_primary_that_recovers_later_is_used_when_the_backup_dies(faults, caller):
    faults.fail("primary.connect")
    line = Line(faults)
    await line.keep_quiet(100)
    faults.recover()
    await (line.talk(45, pause=1) if caller == "talks" else line.keep_quiet(45))
    faults.fail("backup.frame")
    await line.keep_quiet(1)
    await line.talk(3)
    assert line.transcripts == line.sent
    assert sorted(line.changes) == [("backup", False), DOWN, UP]


async def test_redialling_backs_off_to_a_cap(faults):
    dialled = []

    async def refuse():
        dialled.append(round(now()))
        raise APIConnectionError

    faults.call("primary.connect", refuse)
    Line(faults)
    await settle(125)
    assert dialled == [0, 0, 1, 3, 7, 15, 31, 61, 91, 121]


@regression
async def test_a_probe_that_reads_but_never_transcribes_is_replaced(faults):
    faults.fail("primary.connect", times=1)
    faults.go_silent("primary.transcript")
    line = Line(faults)
    await line.talk(35, pause=1)
    assert (faults.opened["primary"], faults.still_open) == (3, ["backup", "primary"])


async def test_when_every_provider_fails_each_is_tried_once_and_the_stream_raises(faults):
    providers = [fakes.STT(faults, name=name) for name in ("primary", "backup")]
    for provider in providers:
        faults.call(f"{provider.label}.connect", dies_after(1))
    async with stt.FallbackAdapter(providers, max_retry_per_stt=0).stream() as stream:
        with pytest.raises(APIConnectionError, match="all STTs failed"):
            await anext(stream)
    assert (now(), faults.still_open) == (pytest.approx(2, abs=0.2), [])


@pytest.mark.parametrize("seed", range(30))
async def test_random_outages_lose_repeat_and_reorder_nothing(faults, seed):
    rng = random.Random(seed)
    line = Line(faults, max_retry_per_stt=rng.choice([0, 1]))
    for _ in range(rng.randint(1, 5)):
        name = rng.choice(["primary", "backup"])
        rng.choice([faults.fail, faults.hang])(f"{name}.connect")
        faults.delay(f"{name}.close", rng.uniform(0, 3))
        faults.fail(f"{name}.frame")
        await line.keep_quiet(1)  # the frame that it dies on is one that it has read
        faults.recover(f"{name}.frame")
        await line.talk(rng.randint(1, 60), pause=rng.choice([0.1, 0.7]))
        faults.recover()
        await line.talk(60, pause=1)
    await line.hang_up()
    assert line.transcripts == line.sent
    for name in ("primary", "backup"):
        states = [available for label, available in line.changes if label == name]
        assert states == ([False, True] * len(states))[: len(states)]
    assert (faults.still_open, other_tasks()) == ([], set())
