"""A healthy STT that only looks late keeps its stream, and every word comes out."""

import pytest
from livekit.agents import stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import FRAME_SECONDS, tone

from failover.talk import EarStream, Phone, Wire
from support import settle

PLAIN, TIMED = {}, {"timestamps": True}
either = pytest.mark.parametrize("habits", [PLAIN, TIMED], ids=["plain", "timed"])


async def transcribe(wire, *recording):
    """Push words and seconds of silence all at once, as from a file."""
    for part in recording:
        if isinstance(part, str):
            wire.said.append(part)
            wire.push(fakes.speech(part))
        else:
            for _ in range(round(part / FRAME_SECONDS)):
                wire.push(tone(level=0))
    wire.stream.end_input()
    await wire.reading


@either
async def test_a_plugins_own_retry_keeps_a_recording_that_is_longer_than_the_buffer(faults, habits):
    faults.fail("primary.connect", times=1)
    async with Wire(faults, habits, habits) as wire:
        await transcribe(wire, "first", 40, "second", 40, "third", 1)
    assert (wire.heard, wire.changes) == (wire.said, [])


@either
@pytest.mark.parametrize(
    "recording", [("first", 45, "second", 1), (150, "first", 1), (15, "hi", 1)]
)
async def test_a_recording_gets_as_long_as_it_would_take_to_play(faults, habits, recording):
    async with Wire(faults, habits | {"real_time": True}, habits) as wire:
        await transcribe(wire, *recording)
    assert (wire.heard, wire.changes, faults.opened["backup"]) == (wire.said, [], 0)


async def test_a_slow_batch_stt_finishes_a_recording(faults):
    wire = Wire(faults, PLAIN)
    batch = fakes.STT(faults, name="batch", streaming=False)
    wire.adapter = stt.FallbackAdapter([batch], vad=fakes.VAD(faults))
    faults.delay("batch.recognize", 40)
    async with wire:
        await transcribe(wire, "first", 1, "second", 1)
    assert wire.heard == wire.said


@either
@pytest.mark.parametrize("phrases", [8, 30])
async def test_a_monologue_whose_pauses_only_the_vad_hears_is_not_late(faults, habits, phrases):
    async with Phone(faults, habits | {"endpointing": 1.0}, habits) as phone:
        for _ in range(phrases):
            await phone.say(20, pause=0.6)
        await phone.keep_quiet(15)
        assert (phone.heard, phone.changes, faults.opened["backup"]) == (phone.said, [], 0)


@pytest.mark.regression
@either
async def test_a_frozen_provider_is_replaced_once_the_monologue_ends(faults, habits):
    async with Phone(faults, habits, habits) as phone:
        phone.primary.is_frozen = True
        for _ in range(8):
            await phone.say(20, pause=0.6)
        await phone.keep_quiet(11)
        assert phone.heard == phone.said


@either
@pytest.mark.parametrize("turn_detection", ["vad", "manual"])
async def test_a_provider_is_not_late_with_words_that_a_mute_cut_off(
    faults, habits, turn_detection
):
    phone = Phone(faults, habits, habits)
    phone.turn_detection = turn_detection
    async with phone:
        await phone.speak("one moment")
        phone.session.input.set_audio_enabled(False)
        await settle(30)
        phone.session.input.set_audio_enabled(True)
        await phone.say("I am back", pause=15)
        assert (phone.heard, phone.changes, faults.opened["backup"]) == (phone.said, [], 0)


@pytest.mark.regression
async def test_a_frozen_provider_is_replaced_when_a_muted_turn_is_committed(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    phone.turn_detection = "manual"
    async with phone:
        phone.primary.is_frozen = True
        await phone.speak("my balance")
        phone.session.input.set_audio_enabled(False)
        phone.session.commit_user_turn()
        await settle(11)
        assert phone.heard == phone.said


async def test_a_long_recording_waits_for_a_stream_that_is_slow_to_enter(faults, monkeypatch):
    async def enter(self):
        await settle(0.1)
        return self

    monkeypatch.setattr(EarStream, "__aenter__", enter)
    async with Wire(faults, PLAIN, PLAIN) as wire:
        await transcribe(wire, "first", 70, "second", 1)
    assert wire.heard == wire.said


async def test_a_backup_gets_the_utterances_that_a_batch_stt_still_has_queued(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    batch = fakes.STT(faults, name="batch", streaming=False)
    phone.adapter = stt.FallbackAdapter([batch, phone.backup], vad=fakes.VAD(faults))
    seconds = [9, 9, 9, 14, 1]
    faults.call("batch.recognize", lambda: settle(seconds.pop(0)))
    async with phone:
        for pause in (2.5, 2.5, 2.5, 20, 60):
            await phone.say(1, pause)
        assert phone.heard == phone.said


@pytest.mark.parametrize("then", ["cough", "drop", "die"])
async def test_a_transcript_that_ends_before_its_last_word_is_not_repeated(faults, then):
    async with Phone(faults, TIMED | {"last_word": 0}, TIMED) as phone:
        await phone.say("please pay the gas bill", pause=3)
        if then == "cough":
            await phone.cough()
        else:
            getattr(phone.primary, then)()
        await phone.keep_quiet(15)
        assert phone.heard == phone.said
