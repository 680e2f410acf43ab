"""What docs/stt-failover.md says of streams, where no other test holds it."""

import asyncio

import pytest
from livekit.agents import APIError
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from failover.talk import Phone, Wire
from livekit_hardened import set_hedge_delay
from livekit_hardened.confirm.caller_line import Line
from support import now, settle
from teardown.test_promises import run_sample

DOWN = ("primary", False)
PLAIN = {}


async def test_the_sample_for_an_stt(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    ears = {"primary": phone.primary, "backup": phone.backup}
    phone.adapter = (await run_sample("stt-failover.md", "set_hedge_delay(", **ears)).adapter
    async with phone:
        phone.primary.is_frozen = True
        await phone.say("hello", pause=1.5)
        assert phone.heard == ["hello"]


async def test_a_backup_gets_one_utterance_and_is_closed_after_two_timeouts(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    set_hedge_delay(phone.adapter, 1)
    async with phone:
        await phone.keep_quiet(30)
        await phone.cough(2)
        await phone.keep_quiet(20.5)
        assert phone.streams == [(1, 1), (1, 1)]
        await phone.keep_quiet(1)
        assert phone.streams == [(1, 1), (1, 0)]
    assert phone.backup.seconds_sent == pytest.approx(1 + 2 + 3, abs=0.25)


@pytest.mark.parametrize(("delay", "seconds"), [(None, 10), (1, 10), (15, 15)])
async def test_when_unread_audio_goes_to_the_backup(faults, delay, seconds):
    faults.hang("primary.connect")
    wire = Wire(faults, PLAIN, PLAIN)
    set_hedge_delay(wire.adapter, delay)
    async with wire:
        await wire.say("hello", pause=seconds - 0.5)
        assert faults.opened["backup"] == 0
        await wire.say("again", pause=1)
        assert wire.heard == wire.said


@pytest.mark.parametrize(("delay", "seconds"), [(None, 30 + 10), (1, 1)])
async def test_when_a_recording_goes_to_the_backup(faults, delay, seconds):
    wire = Wire(faults, {"stays_open": True}, PLAIN)
    set_hedge_delay(wire.adapter, delay)
    wire.primary.is_frozen = True
    async with wire:
        for frame in [fakes.speech("hello"), *[tone(level=0)] * 299]:
            wire.push(frame)
        wire.stream.end_input()
        await wire.reading
        assert (wire.heard, now()) == (["hello"], pytest.approx(seconds, abs=0.3))


async def test_an_interim_transcript_restarts_the_delay(faults):
    phone = Phone(faults, {"interims": True, "latency": 0.9, "endpointing": 0.6}, PLAIN)
    set_hedge_delay(phone.adapter, 1)
    async with phone:
        await phone.say("hello", pause=1.2)
        assert phone.heard == []
        await phone.keep_quiet(2)
        assert (phone.heard, faults.opened["backup"]) == (["hello"], 0)


@pytest.mark.parametrize(
    ("last", "seconds", "fails"),
    [("transcript", 30, False), ("sound", 120, False), ("interim words", 120, True)],
)
async def test_how_long_a_stream_outlives_its_input(faults, last, seconds, fails):
    async with Wire(faults, {"stays_open": True, "interims": last == "interim words"}) as wire:
        await wire.say("goodbye")
        if last == "sound":
            await wire.cough()
        elif last == "interim words":
            await wire.speak("and")
            await settle()
            wire.primary.is_frozen = True
        wire.stream.end_input()
        began = now()
        [outcome] = await asyncio.gather(wire.reading, return_exceptions=True)
        assert now() - began == pytest.approx(seconds, abs=0.3)
        assert (isinstance(outcome, APIError), wire.changes) == (fails, [DOWN] * fails)


async def test_a_replay_begins_3_s_before_the_unread_audio(faults):
    async with Phone(faults, PLAIN, PLAIN) as phone:
        await phone.say("hello", pause=30)
        phone.primary.die()
        await settle(0.01)
        assert phone.backup.seconds_sent == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("reads", [True, False])
async def test_a_probe_with_nothing_to_hear_is_replaced_after_30_s(faults, reads):
    async def fail():
        faults.delay("primary.connect", 0 if reads else 1000)
        raise RuntimeError("down")

    faults.call("primary.connect", fail)
    line = Line(faults)
    await line.keep_quiet(30)
    assert faults.opened["primary"] == 2
    await line.keep_quiet(3)
    assert faults.opened["primary"] == 3


async def test_without_a_vad_a_deaf_stt_looks_like_a_quiet_caller(faults):
    async with Wire(faults, PLAIN, PLAIN) as wire:
        wire.primary.is_frozen = True
        await wire.say("hello", pause=130)
        assert (wire.heard, wire.changes, faults.opened["backup"]) == ([], [], 0)


@pytest.mark.parametrize(("seconds", "at_its_end"), [(45, True), (55, False)])
async def test_when_an_stt_that_froze_during_a_monologue_is_found_out(faults, seconds, at_its_end):
    async with Phone(faults, PLAIN, PLAIN) as phone:
        phone.primary.is_frozen = True
        await phone.say(seconds * 10, pause=11)
        assert phone.heard == phone.said * at_its_end
        await phone.say("hello", pause=11)
        assert phone.heard[-1] == "hello"
