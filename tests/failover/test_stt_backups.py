"""What a backup STT is sent, when it is believed, and that a healthy one is always reached."""

import logging
from types import SimpleNamespace

import pytest
from livekit.agents import APIConnectionError, stt
from livekit.plugins import faults as fakes

from failover.talk import Phone, Whisper, Wire
from livekit_hardened import set_hedge_delay
from support import events, now, settle

regression = pytest.mark.regression
PLAIN = {}
any_delay = pytest.mark.parametrize("delay", [None, 1])


def phone_with_whisper(faults, habits, delay):
    phone = Phone(faults, habits)
    phone.adapter = stt.FallbackAdapter([phone.primary, Whisper(faults)], vad=fakes.VAD(faults))
    set_hedge_delay(phone.adapter, delay)
    return phone


# With no provider failing


@any_delay
@pytest.mark.parametrize("seconds", [0.3, 3])
async def test_an_empty_final_transcript_is_an_answer(faults, delay, seconds):
    phone = Phone(faults, {"empty_finals": True}, PLAIN)
    set_hedge_delay(phone.adapter, delay)
    async with phone:
        await phone.cough(seconds)
        await phone.keep_quiet(40)
        assert (len(phone.finals), phone.heard, faults.opened["backup"]) == (1, [], 0)


@any_delay
@pytest.mark.parametrize("empty_finals", [True, False])
async def test_whisper_is_not_asked_about_a_cough(faults, delay, empty_finals):
    async with phone_with_whisper(faults, {"empty_finals": empty_finals}, delay) as phone:
        for pause in (35, 12, 3):
            await phone.cough()
            await phone.keep_quiet(pause)
            if pause < 20:
                await phone.say("good morning", pause=2)
        assert (phone.heard, faults.visits("backup.recognize")) == (phone.said, 0)


@any_delay
async def test_whisper_is_not_asked_about_several_coughs_during_a_reply(faults, delay):
    async with phone_with_whisper(faults, PLAIN, delay) as phone:
        reply = phone.session.say("word " * 300)
        for _ in range(3):
            await phone.keep_quiet(6)
            await phone.cough()
        await phone.keep_quiet(30)
        assert (reply.interrupted, faults.visits("backup.recognize")) == (False, 0)


@pytest.mark.parametrize("mode", ["stt", "vad"])
@pytest.mark.parametrize(
    ("options", "pause"),
    [
        ({"eot_timeout_ms": 3000}, 2.2),
        ({"endpointing": 3.0}, 2.2),
        ({"extra_kwargs": {"turn_end_timeout_ms": 11000}}, 10.5),
        ({"turn_detection": {"type": "semantic_vad"}}, 3.5),
        ({"turn_detection": SimpleNamespace(type="semantic_vad")}, 3.5),
        ({"min_turn_silence": 3000}, 2.2),
    ],
)
async def test_an_stt_is_not_late_before_its_own_limit(faults, mode, options, pause):
    habits = {"endpointing": pause + 0.4, "reports_speech": "after"}
    phone = Phone(faults, habits, {"reports_speech": "after"})
    phone.primary._opts, phone.turn_detection = SimpleNamespace(**options), mode
    set_hedge_delay(phone.adapter, 1)
    async with phone:
        await phone.say("my number is", pause)
        await phone.say("5 5 5", pause=20)
        assert (phone.turns, faults.opened["backup"]) == (["my number is 5 5 5"], 0)


async def test_an_stt_that_ends_the_turns_may_wait_through_a_pause(faults):
    phone = Phone(
        faults, {"endpointing": 3, "reports_speech": "after"}, {"reports_speech": "after"}
    )
    phone.turn_detection = "stt"
    set_hedge_delay(phone.adapter, 1)
    async with phone:
        await phone.say("my number is", pause=2.2)
        await phone.say("5 5 5", pause=20)
        assert (phone.turns, faults.opened["backup"]) == (["my number is 5 5 5"], 0)


async def test_a_backup_that_is_down_is_sent_nothing_while_the_primary_serves(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    phone.adapter._status[1].available = False
    async with phone:
        for _ in range(12):
            await phone.say(3, pause=10)
        assert (phone.heard, faults.opened["backup"]) == (phone.said, 0)


async def test_a_backup_is_not_asked_about_words_that_a_restart_of_the_vad_cut_in_two(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    set_hedge_delay(phone.adapter, 0.3)
    async with phone:
        await phone.speak(5)
        faults.fail("vad.frame", times=3)
        await phone.say(60, pause=3)
        assert (phone.heard, faults.opened["backup"]) == (phone.said, 0)


@regression
async def test_the_audio_of_a_stream_that_is_closed_early_is_counted_as_usage(faults):
    phone = Phone(faults, PLAIN, PLAIN)
    usage = events(phone.adapter, "metrics_collected")
    async with phone:
        await phone.cough()
        await phone.keep_quiet(12)
        await phone.say("hello")
        counted = [(metrics.label, metrics.audio_duration) for metrics in usage]
        assert counted == [("backup", pytest.approx(phone.backup.seconds_sent))]


# In an outage


@regression
@any_delay
@pytest.mark.parametrize(("speech", "pause"), [([20], 1), ([1, 1, 1], 3), ([8, 1, 1], 20)])
async def test_whisper_is_believed_about_a_sentence_or_a_third_try(faults, delay, speech, pause):
    async with phone_with_whisper(faults, PLAIN, delay) as phone:
        phone.primary.is_frozen = True
        for words in speech:
            await phone.say(words, pause)
        await phone.keep_quiet(delay or 10)
        assert phone.heard == phone.said


@regression
@pytest.mark.parametrize(("hellos", "pause"), [(1, 8.5), (6, 4.5)])
async def test_an_stt_that_ends_the_turns_is_replaced_after_its_limit(faults, hellos, pause):
    phone = Phone(faults, *[{"endpointing": 4, "reports_speech": "after"}] * 2)
    phone.turn_detection = "stt"
    set_hedge_delay(phone.adapter, 1)
    async with phone:
        phone.primary.is_frozen = True
        for _ in range(hellos):
            await phone.say("hello", pause)
        assert phone.heard
        await phone.keep_quiet(5)
        assert " ".join(phone.turns).split() == phone.said


@regression
@any_delay
@pytest.mark.parametrize("says_hello", [True, False])
@pytest.mark.parametrize(("fault", "within"), [("fail", 4), ("hang", 11)])
async def test_an_unreachable_backup_is_asked_again(faults, delay, says_hello, fault, within):
    phone = Phone(faults, PLAIN, PLAIN)
    set_hedge_delay(phone.adapter, delay)
    phone.primary.is_frozen = True
    if fault == "fail":
        faults.fail("backup.connect")
    else:
        faults.call("backup.connect", lambda: settle(0 if now() > 40.1 else 1e6))
    async with phone:
        await phone.say("my balance", pause=4)
        while now() < 33:
            await (phone.say("hello", pause=6) if says_hello else phone.keep_quiet(1))
        await phone.keep_quiet(40 - now())
        assert (phone.heard, faults.visits("backup.connect") > 0) == ([], True)
        faults.recover()
        await phone.keep_quiet(within)
        assert phone.heard == phone.said


@regression
async def test_a_backup_that_was_deaf_gets_a_new_connection_when_the_caller_tries_again(faults):
    async with Phone(faults, PLAIN, PLAIN) as phone:
        phone.primary.is_frozen = phone.backup.is_frozen = True
        await phone.say(20, pause=12)
        phone.backup.is_frozen = False
        await phone.keep_quiet(25)
        await phone.say("hello", pause=11)
        assert (phone.heard, faults.opened["backup"]) == (phone.said, 2)


@regression
@pytest.mark.parametrize("is_known", [True, False])
async def test_a_known_provider_gets_a_new_connection_when_no_backup_helps(faults, is_known):
    phone = Phone(faults, PLAIN, PLAIN)
    primary = fakes.STT(faults, name="primary") if is_known else phone.primary
    phone.adapter = stt.FallbackAdapter([primary, phone.backup])
    phone.primary.is_frozen = phone.backup.is_frozen = True
    set_hedge_delay(phone.adapter, 2)
    async with phone:
        faults.go_silent("primary.transcript")
        await phone.say(20, pause=3)
        faults.recover()
        await phone.keep_quiet(2)
        assert (phone.heard, faults.opened["primary"] > 1) == (phone.said * is_known, is_known)
        assert faults.opened["backup"] == 1


async def test_a_second_connection_that_is_refused_marks_nobody_down(faults):
    phone = Phone(faults, PLAIN)
    phone.adapter = stt.FallbackAdapter([fakes.STT(faults, name="primary")])
    changes = events(phone.adapter, "stt_availability_changed")
    async with phone:
        faults.fail("primary.connect")
        await phone.cough(2)
        await phone.keep_quiet(12)
        await phone.say("hello")
        assert (phone.heard, changes) == (["hello"], [])


@regression
async def test_a_provider_that_is_being_probed_is_not_given_a_second_stream(faults):
    """It may be a local model."""
    faults.fail("primary.connect", RuntimeError("down"), times=1)
    async with Phone(faults, PLAIN, PLAIN) as phone:
        await phone.cough()
        await phone.keep_quiet(12)
        assert phone.streams == [(3, 1), (1, 1)]


@regression
async def test_an_error_that_quotes_the_caller_is_in_no_message(faults, caplog):
    caplog.set_level(logging.DEBUG)
    faults.fail("primary.connect", APIConnectionError("could not parse 4111 1111"))
    async with Wire(faults, PLAIN, PLAIN, max_retry_per_stt=0) as wire:
        await wire.say("hello", pause=5)
    assert [r.getMessage() for r in caplog.records if "4111" in r.getMessage()] == []
    assert any("4111" in str(r.exc_info[1]) for r in caplog.records if r.exc_info)
