"""A backup is a second opinion on late speech. Only proof changes who serves the call."""

import re

import pytest
from livekit.agents import stt
from livekit.plugins import faults as fakes

from failover.talk import Ear, Phone, Whisper, Wire
from livekit_hardened import set_hedge_delay
from support import now, settle

regression = pytest.mark.regression
PLAIN, TIMED = {}, {"timestamps": True}
either = pytest.mark.parametrize("habits", [PLAIN, TIMED], ids=["plain", "timed"])
any_delay = pytest.mark.parametrize("delay", [None, 1])
nested_or_not = pytest.mark.parametrize("is_nested", [False, True])


class Masking(Whisper):
    """Answers a number, or noise, with an empty transcript."""

    async def _recognize_impl(self, buffer, **options):
        event = await super()._recognize_impl(buffer, **options)
        if re.search(r"\d|Thank", event.alternatives[0].text):
            event.alternatives[0].text = ""
        return event


def adapter_of(faults, *providers):
    return stt.FallbackAdapter(list(providers), vad=fakes.VAD(faults))


def phone_of(faults, *providers, delay=None):
    phone = Phone(faults, PLAIN)
    phone.adapter = adapter_of(faults, *providers)
    set_hedge_delay(phone.adapter, delay)
    return phone


@any_delay
@nested_or_not
async def test_a_non_streaming_providers_empty_answer_is_an_answer(faults, delay, is_nested):
    primary = Masking(faults, "primary")
    primary = adapter_of(faults, primary) if is_nested else primary
    async with phone_of(faults, primary, Ear(faults, "backup"), delay=delay) as phone:
        await phone.say("hello there")
        await phone.say("4 1 1 1 2 2 2 2", pause=15)
        await phone.cough(1.5)
        await phone.keep_quiet(15)
        assert [final.text for final in phone.finals] == ["hello there"]
        assert (faults.visits("primary.recognize"), faults.opened["backup"]) == (3, 0)


@any_delay
@nested_or_not
@pytest.mark.parametrize("pauses", [[], [1], [8], [1, 1, 1, 1]])
async def test_whisper_is_not_asked_about_coughs(faults, delay, is_nested, pauses):
    backup = adapter_of(faults, Whisper(faults)) if is_nested else Whisper(faults)
    async with phone_of(faults, Ear(faults, "primary", **TIMED), backup, delay=delay) as phone:
        await phone.say("hold on")
        for pause in (*pauses, 25):
            await phone.cough()
            await phone.keep_quiet(pause)
        assert (phone.heard, faults.visits("backup.recognize")) == (phone.said, 0)


@either
async def test_whisper_is_not_asked_about_a_cough_straight_after_a_sentence(faults, habits):
    primary = Ear(faults, "primary", words_per_final=8, **habits)
    async with phone_of(faults, primary, Whisper(faults)) as phone:
        await phone.speak(8)
        await phone.cough(0.9)
        await phone.keep_quiet(25)
        assert (phone.heard, faults.visits("backup.recognize")) == (phone.said, 0)


@regression
@any_delay
async def test_a_known_provider_is_asked_itself_about_one_short_word(faults, delay):
    primary = fakes.STT(faults, name="primary")
    async with phone_of(faults, primary, Whisper(faults), delay=delay) as phone:
        faults.go_silent("primary.transcript")
        await phone.say("yes", pause=0.5)
        faults.recover()
        await phone.keep_quiet(delay or 10)
        assert (phone.heard, faults.visits("backup.recognize")) == (["yes"], 0)


@regression
@any_delay
@either
@pytest.mark.parametrize("stays_open", [False, True])
@pytest.mark.parametrize("is_in_mid_sentence", [False, True])
async def test_one_lost_race_leaves_the_call_with_the_primary(
    faults, delay, habits, stays_open, is_in_mid_sentence
):
    masks = {"spelling": {"4111": "[CARD]", "um": "erm"}}
    phone = Phone(faults, habits | masks, habits | {"stays_open": stays_open})
    set_hedge_delay(phone.adapter, delay)
    async with phone:
        phone.primary.is_frozen = True
        await phone.say("um", pause=0.5)
        phone.primary.is_frozen = False
        await phone.keep_quiet((delay or 10) + (-0.4 if is_in_mid_sentence else 5))
        await phone.say("the number of my card is 4111", pause=5)
        assert " ".join(phone.heard) == "um the number of my card is [CARD]"
        assert (list(phone.backup.heard), phone.changes) == (["um"], [])
        assert phone.streams == [(2, 1), (1, 0)]


@regression
@either
async def test_a_backup_finishes_what_it_was_asked_before_the_primary_goes_on(faults, habits):
    backup = habits | {"words_per_final": 10, "real_time": True, "stays_open": True}
    async with Phone(faults, habits, backup) as phone:
        phone.primary.is_frozen = True
        await phone.say(50, pause=9.9)
        phone.primary.is_frozen = False
        await phone.say(20, pause=12)
        assert (phone.heard, list(phone.backup.heard)) == (phone.said, phone.said[:50])


@regression
@pytest.mark.parametrize("fault", ["die", "drop"])
async def test_the_primary_gets_the_rest_if_the_backup_fails_half_way(faults, fault):
    backup = TIMED | {"words_per_final": 10, "real_time": True}
    async with Phone(faults, TIMED, backup) as phone:
        phone.primary.is_frozen = True
        await phone.say(50, pause=13)
        assert 0 < len(phone.heard) < 50
        phone.primary.is_frozen = False
        getattr(phone.backup, fault)()
        await phone.keep_quiet(2)
        await phone.say(2)
        assert phone.heard == phone.said


@regression
async def test_without_a_session_no_word_behind_a_hung_request_is_lost(faults):
    wire = Wire(faults, PLAIN, PLAIN)
    wire.adapter = adapter_of(faults, Whisper(faults, "primary"), wire.backup)
    faults.call("primary.recognize", lambda: settle(1000), times=1)
    async with wire:
        for _ in range(4):
            await wire.say(3, pause=3)
        await wire.keep_quiet(3)
        assert (wire.heard, list(wire.backup.heard)) == (wire.said, wire.said[:3])


@regression
@either
@pytest.mark.parametrize("stays_open", [False, True])
@pytest.mark.parametrize(("delay", "waits"), [(None, [10, 5, 5, 0]), (1, [1, 1, 1, 0])])
async def test_the_third_loss_in_a_row_hands_the_call_over(
    faults, habits, stays_open, delay, waits
):
    phone = Phone(faults, habits, habits | {"stays_open": stays_open})
    set_hedge_delay(phone.adapter, delay)
    async with phone:
        phone.primary.is_frozen = True
        for turn, wait in enumerate(waits, 1):
            await phone.speak(3)
            began = now()
            while phone.heard != phone.said and now() < began + 20:
                await phone.keep_quiet(0.1)
            assert now() - began == pytest.approx(wait + 0.4, abs=0.3)
            await phone.keep_quiet(3 if delay is None else 1)
            assert phone.changes == [("primary", False)] * (turn >= 3)


@regression
async def test_a_primary_that_answers_again_has_its_whole_delay_back(faults):
    async with Phone(faults, PLAIN, PLAIN) as phone:
        for _ in range(4):
            phone.primary.is_frozen = True
            await phone.say(1, pause=9)
            assert phone.heard != phone.said
            await phone.keep_quiet(3)
            phone.primary.is_frozen = False
            await phone.say(1, pause=2)
        assert (phone.heard, phone.changes) == (phone.said, [])
