"""A streaming STT is judged by the caller's voice."""

import asyncio
import gc
import math
import time

import pytest
from livekit.agents import Agent, function_tool
from livekit.plugins.faults import ToolCall, offline_session
from livekit.plugins.faults.audio import tone

from failover.talk import Phone
from livekit_hardened import set_hedge_delay
from livekit_hardened.providers.transcription import owed
from support import before, now, other_tasks, reached, settle

regression = pytest.mark.regression
DOWN = ("primary", False)
PLAIN, TIMED = {}, {"timestamps": True, "interims": True}
either = pytest.mark.parametrize("habits", [PLAIN, TIMED], ids=["plain", "timed"])


def phone_with_delay(delay, faults, *habits):
    phone = Phone(faults, *habits)
    set_hedge_delay(phone.adapter, delay)
    return phone


@regression
@either
@pytest.mark.parametrize("delay", [None, 1])
async def test_a_frozen_provider_is_covered_for_after_the_delay(faults, habits, delay):
    async with phone_with_delay(delay, faults, habits, habits) as phone:
        await phone.say("good morning")
        phone.primary.is_frozen = True
        await phone.say("my balance please", pause=delay or 10)
        assert phone.streams == [(1, 1), (0, 0)]
        await phone.keep_quiet(0.5)
        assert phone.heard == phone.said
        await phone.say("thank you", pause=(delay or 5) + 0.5)
        assert (phone.heard, phone.changes) == (phone.said, [])
        assert "morning" not in phone.backup.heard
    assert (faults.still_open, other_tasks()) == ([], set())


@regression
@either
async def test_words_spoken_during_the_wait_follow_in_order(faults, habits):
    async with Phone(faults, habits, habits) as phone:
        phone.primary.is_frozen = True
        await phone.say("my balance please", pause=4)
        await phone.say("hello", pause=5.5)
        await phone.speak("is there anybody there at all on this line")
        assert phone.heard == phone.said[:4]
        await phone.keep_quiet(6)
        assert phone.heard == phone.said


@regression
async def test_a_frozen_backup_is_passed_over(faults):
    async with Phone(faults, PLAIN, PLAIN, PLAIN) as phone:
        phone.primary.is_frozen = phone.backup.is_frozen = True
        await phone.say("hello", pause=21)
        assert (phone.heard, phone.changes) == (["hello"], [])


@regression
async def test_a_backup_that_fails_when_asked_brings_in_the_next_at_once(faults):
    async with Phone(faults, PLAIN, PLAIN, PLAIN) as phone:
        phone.primary.is_frozen = True
        faults.fail("backup.connect", RuntimeError("down"))
        await phone.say("hello", pause=10.5)
        assert phone.heard == ["hello"]


@regression
async def test_the_backup_serves_if_the_primary_dies_while_it_is_being_asked(faults):
    async with phone_with_delay(1, faults, PLAIN, {"latency": 2}) as phone:
        phone.primary.is_frozen = True
        await phone.say("hello", pause=1.5)
        phone.primary.die()
        await phone.say("again", pause=3)
        assert (phone.heard, phone.streams[1][1]) == (phone.said, 1)


@regression
@pytest.mark.parametrize("delay", [None, 1])
async def test_three_losses_in_a_row_mark_a_provider_down(faults, delay):
    phone = phone_with_delay(delay, faults, PLAIN, PLAIN)
    phone.primary.is_frozen = True
    for changes in ([], [], [DOWN]):
        async with phone:
            await phone.say("hello", pause=12)
        assert (phone.heard, phone.changes) == (phone.said, changes)


@regression
async def test_the_voice_is_followed_across_a_handoff(faults):
    async with phone_with_delay(1, faults, PLAIN, PLAIN) as phone:
        await phone.say("sales please")
        phone.session.update_agent(phone.new_agent())
        await phone.keep_quiet(3)
        phone.primary.is_frozen = True
        await phone.say("hello", pause=2)
        assert phone.heard == phone.said


@regression
@pytest.mark.skipif(before("1.8.9"), reason="no provider asks to be flushed yet")
async def test_a_backup_that_waits_for_a_flush_gets_one(faults):
    async with phone_with_delay(1, faults, PLAIN, {"waits_for_flush": True}) as phone:
        phone.primary.is_frozen = True
        await phone.say("hello", pause=2)
        phone.primary.die()
        await phone.say("again", pause=0.8)
        assert phone.heard == phone.said


@regression
async def test_replayed_and_later_words_have_their_true_times(faults, monkeypatch):
    loop, began = asyncio.get_running_loop(), time.time()
    monkeypatch.setattr(time, "time", lambda: began + loop.time())
    async with Phone(faults, TIMED, TIMED) as phone:
        phone.primary.is_frozen, times = True, []
        await phone.keep_quiet(5)
        for pause in (6, 8, 7):
            times.append(now())
            await phone.say(1, pause)
        assert [final.start_time for final in phone.finals] == pytest.approx(times, abs=0.15)
        assert [f.words[0].end_time - 0.1 for f in phone.finals] == pytest.approx(times, abs=0.15)


@either
@pytest.mark.parametrize("delay", [None, 1])
async def test_a_healthy_primary_causes_no_request_to_a_backup(faults, habits, delay):
    async with phone_with_delay(delay, faults, habits | {"latency": 0.8}, habits) as phone:
        for words, pause in [(1, 0.2), (30, 15), (3, 0.5), (200, 1), (2, 70), (1, 15)]:
            await phone.say(words, pause)
        assert (phone.heard, phone.streams) == (phone.said, [(1, 1), (0, 0)])


@pytest.mark.skipif(before("1.8.9"), reason="no provider asks to be flushed yet")
async def test_a_provider_is_not_late_until_it_has_had_the_flush_that_it_waits_for(faults):
    phone = phone_with_delay(1, faults, *[{"waits_for_flush": True}] * 2)
    phone.turn_detection = "manual"
    async with phone:
        await phone.say("hello", pause=15)
        assert (phone.heard, faults.opened["backup"]) == ([], 0)
        phone.primary.is_frozen = True
        phone.session.commit_user_turn()
        await phone.keep_quiet(1.5)
        assert phone.heard == ["hello"]


async def test_speech_that_the_session_withholds_from_the_stt_is_not_owed(faults):
    async with phone_with_delay(1, faults, PLAIN, PLAIN) as phone:
        phone.session.say("word " * 50, allow_interruptions=False)
        await phone.keep_quiet(1)
        await phone.say("but", pause=15)
        assert (list(phone.primary.heard), faults.opened["backup"]) == ([], 0)


async def test_a_stream_that_a_tool_opens_is_not_judged_by_the_callers_voice(faults):
    other = phone_with_delay(1, faults, PLAIN, PLAIN)

    @function_tool
    async def transcribe():
        """Listens to hold music."""
        async with other.adapter.stream() as stream:
            await faults.at("tool")
            for _ in range(100):
                stream.push_frame(tone())
                await settle(0.1)

    async with offline_session(faults, [ToolCall("transcribe")]) as session:
        await session.start(Agent(instructions="", tools=[transcribe]))
        session.generate_reply(user_input="go")
        await reached(faults, "tool")
        await settle(1)
        session.input.audio.say("hello")
        await settle(15)
    assert (faults.opened["primary"], faults.opened["backup"]) == (1, 0)


@either
async def test_a_cough_changes_nothing(faults, habits):
    """Not even when the backup, which is quicker, is still connected as the caller goes on."""
    async with phone_with_delay(1, faults, habits | {"latency": 0.8}, habits) as phone:
        await phone.say("good morning", pause=2)
        for pause in (2, 30):
            await phone.cough()
            await phone.keep_quiet(pause)
            assert phone.streams[1][1] == (pause == 2)
            await phone.say("good morning", pause=2)
        assert (phone.heard, phone.changes, phone.streams) == (phone.said, [], [(1, 1), (2, 0)])


@pytest.mark.parametrize("spelling", [{}, {"25": "twenty five"}, {"euros": "Euro."}])
async def test_words_that_were_reported_do_not_win_however_they_are_spelt(faults, spelling):
    habits = {"words_per_final": 2}, {"spelling": spelling}
    async with phone_with_delay(1, faults, *habits) as phone:
        await phone.speak("25 euros")
        await phone.cough(2)
        await phone.keep_quiet(30)
        assert list(phone.backup.heard) == phone.said
        assert (phone.heard, phone.streams) == (phone.said, [(1, 1), (1, 0)])


async def test_a_slow_provider_that_answers_first_goes_on_serving(faults):
    async with Phone(faults, {"latency": 12}, {"latency": 5}) as phone:
        await phone.say("hello", pause=20)
        assert (phone.heard, phone.changes, phone.streams) == (["hello"], [], [(1, 1), (1, 0)])


async def test_with_an_infinite_delay_only_a_failure_brings_in_the_backup(faults):
    async with phone_with_delay(math.inf, faults, PLAIN, PLAIN) as phone:
        phone.primary.is_frozen = True
        await phone.say("hello", pause=40)
        assert faults.opened["backup"] == 0
        phone.primary.die()
        await phone.keep_quiet(1)
        assert phone.heard == ["hello"]


async def test_time_for_which_the_loop_was_blocked_is_not_silence(faults):
    async with phone_with_delay(1, faults, {"latency": 1.1}, PLAIN) as phone:
        await phone.say("hello", pause=0.5)
        loop, clock = asyncio.get_running_loop(), asyncio.get_running_loop().time
        loop.time = lambda: clock() + 5
        await phone.keep_quiet(2)
        assert (phone.heard, faults.opened["backup"]) == (["hello"], 0)


async def test_a_close_ends_the_rivals(faults):
    async with phone_with_delay(1, faults, PLAIN, PLAIN, PLAIN) as phone:
        await phone.cough()
        await phone.keep_quiet(3)
        assert phone.streams == [(1, 1)] * 3
    assert (faults.still_open, other_tasks()) == ([], set())


@pytest.mark.own_bug
@pytest.mark.parametrize("method", ["note_final", "begin", "tidy", "spans"])
async def test_a_bug_in_our_bookkeeping_costs_the_call_nothing(faults, monkeypatch, caplog, method):
    monkeypatch.setattr(owed.Owed, method, lambda *_, **__: 1 / 0)
    async with Phone(faults, PLAIN, PLAIN) as phone:
        await phone.say("one", pause=4)
        phone.primary.die()
        await phone.say("two", pause=4)
        assert set(phone.heard) == {"one", "two"}
    assert "internal error" in caplog.text


@either
async def test_nothing_grows_over_thousands_of_utterances(faults, habits):
    def census():
        gc.collect()
        ours = [o for o in gc.get_objects() if str(type(o).__module__).startswith("livekit_hard")]
        frames = sum(type(o).__name__ == "AudioFrame" for o in gc.get_objects())
        return len(ours) + len(asyncio.all_tasks()), frames

    async with phone_with_delay(0.1, faults, habits | {"latency": 0.15}, {"latency": 1}) as phone:
        counts = []
        for utterances in (20, 2000):
            for _ in range(utterances):
                await phone.say(1, pause=0.3)
            await phone.keep_quiet(30)
            counts.append(census())
        assert (phone.heard, faults.opened["primary"]) == (phone.said, 1)
        assert faults.opened["backup"] > 2000
    assert counts[1][0] <= counts[0][0] + 50  # ended tasks are dropped in batches
    assert counts[1][1] <= counts[0][1] + 30  # the audio is trimmed every 3 s
