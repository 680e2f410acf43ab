"""Every word that is still owed reaches a provider, and the caller's words are reported once."""

import random

import pytest
from livekit.agents import APIError
from livekit.plugins.faults import speech

from failover.talk import Phone, Wire
from livekit_hardened import set_hedge_delay
from support import ends_within, other_tasks, reached, settle

regression = pytest.mark.regression
DOWN = ("primary", False)
PLAIN, TIMED = {}, {"timestamps": True, "interims": True}
dies_or_freezes = pytest.mark.parametrize(
    "fault", ["dies", pytest.param("freezes", marks=regression)]
)
either = pytest.mark.parametrize("habits", [PLAIN, TIMED], ids=["plain", "timed"])


@regression
@pytest.mark.parametrize(("line", "habits"), [(Phone, PLAIN), (Phone, TIMED), (Wire, TIMED)])
@pytest.mark.parametrize("latency", [0.8, 2.7])
async def test_a_final_comes_after_the_caller_has_gone_on(faults, line, habits, latency):
    async with line(faults, habits | {"latency": latency}, habits) as caller:
        await caller.say(5, pause=0.3)
        await caller.speak(round(latency * 10) + 3)
        if len(caller.finals) != 1:
            raise RuntimeError("the first final has not come")
        caller.primary.die()
        await caller.say(3)
        assert caller.heard == caller.said


@regression
@either
async def test_a_word_that_the_caller_repeats_is_kept(faults, habits):
    async with Phone(faults, habits | {"latency": 1}, habits) as phone:
        await phone.say("five", pause=0.5)
        await phone.say("five", pause=0.8)
        phone.primary.die()
        await phone.say("five")
        assert phone.heard == ["five"] * 3


@regression
@pytest.mark.parametrize(
    ("sentence", "rest"),
    [
        ("I'd like to pay the bill", "pay the bill"),
        ("我 想 要 付 账 单", "付 账 单"),
    ],
)
async def test_without_timestamps_the_reported_part_is_cut_off(faults, sentence, rest):
    async with Phone(faults, {"words_per_final": 3, "latency": 0.1}, PLAIN) as phone:
        await phone.speak(" ".join(sentence.split()[:5]))
        phone.primary.die()
        await phone.say(sentence.split()[5])
        assert [final.text for final in phone.finals][1:] == [rest]


@pytest.mark.parametrize("pause", [0, 0.3, 3])
@pytest.mark.parametrize("respelt", [0, 3, 15])
async def test_a_whole_utterance_is_not_reported_again(faults, pause, respelt):
    """The caller goes on before the backup has answered, or after."""
    backup = {"spelling": {f"w{n}": f"other {n}" for n in range(respelt)}, "latency": 1}
    async with Phone(faults, PLAIN, backup) as phone:
        await phone.say(15, pause=1)
        phone.primary.die()
        await phone.keep_quiet(pause)
        await phone.say(3, pause=3)
        assert phone.heard == phone.said


@pytest.mark.parametrize("amount", ["twenty five dollars", "25 dollars", "25 US dollars"])
async def test_an_end_that_is_spelt_otherwise_is_no_new_turn(faults, amount):
    async with Phone(faults, PLAIN, {"spelling": {"$25": amount}}) as phone:
        await phone.speak(15)
        await phone.say("$25", pause=1)
        phone.primary.die()
        await phone.keep_quiet(3)
        assert phone.heard == phone.said


@pytest.mark.parametrize(
    ("backup", "pause"),
    [
        pytest.param({"spelling": {"w17": "other"}, "endpointing": 1.2}, 0, id="joins the two"),
        pytest.param({"words_per_final": 10, "real_time": True}, 1, id="in parts"),
        pytest.param({"spelling": {f"w{n}": "" for n in range(18)}}, 20, id="finds no words"),
    ],
)
async def test_what_follows_an_answered_utterance_is_reported_alone(faults, backup, pause):
    async with Phone(faults, PLAIN, backup) as phone:
        await phone.say(18, pause=0.8)
        phone.primary.die()
        await phone.keep_quiet(pause)
        await phone.say("no cancel that", pause=2)
        assert phone.heard == phone.said


async def test_a_backup_that_ends_speech_before_its_transcript_ends_the_next_turn(faults):
    phone = Phone(faults, {"reports_speech": "after"}, {"reports_speech": "before"})
    phone.turn_detection = "stt"
    async with phone:
        await phone.say(15, pause=1)
        phone.primary.die()
        await phone.keep_quiet(20)
        await phone.say("yes", pause=5)
        assert phone.turns[1:] == ["yes"]


async def test_a_whole_utterance_does_not_seem_to_begin_again(faults):
    """That would interrupt its reply."""
    habits = {"reports_speech": "after", "interims": True}
    async with Phone(faults, habits, habits) as phone:
        await phone.say(15, pause=1)
        reported, phone.kinds = phone.kinds, []
        phone.primary.die()
        await phone.keep_quiet(3)
        assert phone.kinds == []
        await phone.say(15, pause=1)
        assert phone.kinds == reported


@dies_or_freezes
@pytest.mark.parametrize("pause", [0, 0.3])
@pytest.mark.parametrize("digit", ["5", "five"])
async def test_new_digits_are_not_taken_for_reported_ones(faults, fault, pause, digit):
    first = {"words_per_final": 6, "latency": 0.1, "spelling": {"5": digit}}
    async with Phone(faults, first, {"joins_digits": True}) as phone:
        await phone.speak("my number is 5 5 5")
        await phone.cough(0.7)
        if fault == "dies":
            phone.primary.die()
        phone.primary.is_frozen = True
        await phone.keep_quiet(pause)
        await phone.say("1 2 3 4", pause=12)
        assert phone.heard == ["my", "number", "is", digit, digit, digit, "1234"]


@dies_or_freezes
@pytest.mark.parametrize("spelling", [{}, {"pay": "paid", "25": "twenty five"}])
async def test_an_utterance_in_which_the_vad_restarted_is_reported_once(faults, fault, spelling):
    async with Phone(faults, PLAIN, {"spelling": spelling}) as phone:
        await phone.speak("pay")
        await phone.cough(1)
        faults.fail("vad.frame", times=1)
        await phone.cough(2)
        await phone.say("25", pause=3)
        if fault == "dies":
            phone.primary.die()
        phone.primary.is_frozen = True
        await phone.say("thanks", pause=12)
        assert phone.heard == phone.said


@regression
@pytest.mark.parametrize("words_before_the_final", [1, 4, 7])
async def test_speech_reported_before_a_late_final_is_replayed(faults, words_before_the_final):
    """With no VAD and no timestamps, as OpenAI's."""
    async with Wire(faults, {"reports_speech": "before", "latency": 1}, PLAIN) as wire:
        await wire.say(3, pause=1.1 - words_before_the_final / 10)
        await wire.speak(words_before_the_final + 2)
        if len(wire.finals) != 1:
            raise RuntimeError("the first final has not come")
        wire.primary.die()
        await wire.say(2)
        assert wire.heard == wire.said


@regression
@pytest.mark.parametrize(("line", "habits"), [(Phone, PLAIN), (Phone, TIMED), (Wire, TIMED)])
async def test_the_plugins_own_retry_gets_the_utterance_again(faults, line, habits):
    async with line(faults, habits, habits) as caller:
        for _ in range(2):
            await caller.say(3)
            await caller.speak(40)
            caller.primary.drop()
            await caller.say(3)
        assert (caller.heard, caller.changes) == (caller.said, [])
        assert (faults.visits("primary.connect"), faults.opened["backup"]) == (3, 0)


@regression
async def test_the_plugins_own_retry_gets_the_utterance_after_the_input_has_ended(faults):
    async with Wire(faults, {"latency": 2}) as wire:
        await wire.say(3)
        wire.stream.end_input()
        await settle(0.1)
        wire.primary.drop()
        await ends_within(5, wire.reading)
        assert wire.heard == wire.said


@pytest.mark.parametrize(("line", "delay"), [(Phone, None), (Phone, float("inf")), (Wire, None)])
async def test_a_failover_long_after_a_cough_replays_no_stale_audio(faults, line, delay):
    caller = line(faults, TIMED, TIMED)
    set_hedge_delay(caller.adapter, delay)
    async with caller:
        await caller.cough()
        await caller.keep_quiet(50)
        caller.backup.seconds_sent = 0
        caller.primary.die()
        await caller.say("hello", pause=0.5)
        assert caller.heard == ["hello"]
        assert caller.backup.seconds_sent < 6


@regression
@pytest.mark.parametrize("line", [Phone, Wire])
async def test_a_stream_that_ends_in_mid_call_is_failed_over(faults, line):
    async with line(faults, PLAIN, PLAIN) as caller:
        await caller.say(2)
        caller.primary.end()
        await settle()
        assert faults.opened["backup"] == 1
        await caller.say(2)
        assert (caller.heard, caller.changes[0]) == (caller.said, DOWN)


async def test_a_stream_that_ends_with_nobody_to_replace_it_ends_without_an_error(faults):
    async with Wire(faults, PLAIN) as wire:
        await wire.say(2)
        wire.primary.end()
        await ends_within(1, wire.reading)


@regression
async def test_a_provider_that_is_redialled_for_ever_is_replaced(faults):
    async def time_out():
        await settle(4)
        raise APIError("no answer to the handshake")

    faults.call("primary.connect", time_out)
    async with Wire(faults, PLAIN, PLAIN, max_retry_per_stt=1000) as wire:
        await wire.say("hello", pause=10.5)
        assert (wire.heard, wire.changes) == (["hello"], [DOWN])


@pytest.mark.parametrize("line", [Phone, Wire])
async def test_a_provider_that_is_slow_to_connect_is_waited_for_if_it_is_alone(faults, line):
    faults.delay("primary.connect", 45)
    async with line(faults, PLAIN) as caller:
        await caller.say("hello", pause=50)
        assert (caller.heard, caller.changes) == (["hello"], [])


@regression
async def test_a_provider_that_never_reads_fails_in_the_end(faults):
    faults.hang("primary.connect")
    async with Wire(faults, PLAIN) as wire:
        await wire.say("hello")
        await reached(faults, "primary.connect")
        with pytest.raises(APIError, match="all STTs failed"):
            await ends_within(120, wire.reading)


@pytest.mark.parametrize("backup", [[], [PLAIN], [{"latency": 100}]], ids=["none", "quick", "slow"])
@pytest.mark.parametrize("latency", [25, 100])
async def test_a_final_long_after_the_end_of_input_comes_once(faults, backup, latency):
    async with Wire(faults, {"latency": latency}, *backup) as wire:
        await wire.speak(100)
        wire.stream.end_input()
        await ends_within(latency + 1, wire.reading)
        assert wire.heard == wire.said
    assert (faults.still_open, other_tasks()) == ([], set())


async def test_a_backup_cannot_replace_audio_that_is_too_long_to_keep(faults):
    async with Wire(faults, {"latency": 25}, PLAIN) as wire:
        await wire.speak(700)
        wire.stream.end_input()
        await ends_within(26, wire.reading)
        assert (wire.heard, faults.opened["backup"]) == (wire.said, 0)


async def test_a_backup_cannot_replace_unread_audio_that_is_too_long_to_keep(faults):
    faults.delay("primary.connect", 15)
    async with Wire(faults, PLAIN, PLAIN) as wire:
        words = [str(number) for number in range(700)]
        for word in words:
            wire.push(speech(word))
        wire.stream.end_input()
        await ends_within(16, wire.reading)
        assert (wire.heard, faults.opened["backup"]) == (words, 0)


async def test_a_third_provider_gets_no_more_stale_audio_than_the_second(faults):
    phone = Phone(faults, PLAIN, PLAIN, PLAIN)
    set_hedge_delay(phone.adapter, float("inf"))
    async with phone:
        await phone.cough()
        await phone.keep_quiet(50)
        faults.fail("backup.connect", RuntimeError("down"))
        phone.primary.die()
        await phone.say("hello", pause=0.5)
        assert phone.heard == ["hello"]
        assert phone.ears[2].seconds_sent < 6


@regression
@pytest.mark.parametrize("pause", [0, 1])
async def test_a_stream_that_stays_open_after_its_last_transcript_is_ended(faults, pause):
    async with Wire(faults, {"stays_open": True}, PLAIN) as wire:
        await wire.say("goodbye", pause)
        wire.stream.end_input()
        await ends_within(31, wire.reading)
        assert (wire.heard, wire.changes, faults.opened["backup"]) == (["goodbye"], [], 0)
        assert faults.still_open == []


@pytest.mark.parametrize("seed", range(60))
async def test_random_faults_lose_and_repeat_no_word(faults, seed):
    rng = random.Random(seed)

    def habits():
        timestamps = rng.random() < 0.5
        return {
            "latency": rng.choice([0, 0.15, 0.7, 2.5]),
            "timestamps": timestamps,
            "interims": rng.random() < 0.5,
            "words_per_final": rng.choice([4, 100]) if timestamps else 100,
        }

    phone = Phone(faults, habits(), habits(), habits())
    set_hedge_delay(phone.adapter, rng.choice([None, 1]))

    async def talk(utterances):
        for _ in range(utterances):
            await (phone.cough() if rng.random() < 0.2 else phone.speak(rng.randint(1, 25)))
            await phone.keep_quiet(rng.choice([0.2, 0.7, 2, 12]))

    async with phone:
        for _ in range(2):
            await talk(rng.randint(0, 4))
            await phone.speak(rng.randint(0, 8))
            ear = next(ear for ear in phone.ears if ear.connections)
            fault = rng.choice(["drop", "die", "end", "freeze"])
            if fault == "freeze":
                ear.is_frozen = True
            else:
                getattr(ear, fault)()
            await talk(rng.randint(0, 3))
            await phone.keep_quiet(1)
            await phone.say(2, pause=45)
    assert phone.heard == phone.said
    assert (faults.still_open, other_tasks()) == ([], set())
