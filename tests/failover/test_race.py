"""The race: the same for every adapter and kind of request."""

import asyncio
import math
import random
import sys

import pytest
from livekit.agents import Agent, APIConnectionError, APIError, function_tool, llm, stt, tts
from livekit.plugins import faults as fakes

from failover.rigs import REQUESTS, Rig
from livekit_hardened import close_report, set_hedge_delay
from livekit_hardened.providers.attempt import Attempt
from livekit_hardened.providers.health import HealthReporter
from support import before, ends_within, events, now, other_tasks, our_logs, python, settle

regression = pytest.mark.regression
DOWN, UP = ("primary", False), ("primary", True)


@pytest.fixture(params=REQUESTS, ids="-".join)
def rig(request, faults):
    return Rig(faults, *request.param)


def like(rig, **options):
    return Rig(rig.faults, rig.kind, rig.path, **options)


async def seconds_to_answer(rig, limit=200):
    began = now()
    [answer] = await ends_within(limit, asyncio.gather(rig.request(), return_exceptions=True))
    assert answer is True
    return pytest.approx(now() - began, abs=0.06)


async def fail_after(seconds):
    await settle(seconds)
    raise APIConnectionError


def block_the_loop(seconds):
    asyncio.get_running_loop()._clock.now += seconds


# When the next provider is asked


@regression
@pytest.mark.parametrize("fault", ["go_silent", "swallow_cancellation"])
@pytest.mark.parametrize("delay", [0, 0.3, 1, 25])
async def test_the_backup_answers_after_the_hedge_delay(faults, rig, fault, delay):
    set_hedge_delay(rig.adapter, delay)
    getattr(faults, fault)(rig.primary)
    assert await seconds_to_answer(rig) == delay


@pytest.mark.parametrize("delay", [None, 1])
async def test_a_healthy_primary_causes_no_request_to_the_backup(faults, rig, delay):
    set_hedge_delay(rig.adapter, delay)
    faults.delay(rig.primary, 0.9)
    for _ in range(5):
        assert await seconds_to_answer(rig) == 0.9
    assert (faults.visits(rig.backup), faults.opened["backup"], rig.changes) == (0, 0, [])


@regression
async def test_each_provider_is_asked_a_delay_after_the_last(faults, rig):
    rig = like(rig, names=("primary", "backup", "third"))
    set_hedge_delay(rig.adapter, 1)
    faults.go_silent(rig.primary)
    faults.go_silent(rig.backup)
    assert await seconds_to_answer(rig) == 2
    faults.fail(rig.backup)
    assert await seconds_to_answer(rig) == 1
    assert rig.changes == [("backup", False)]


@regression
@pytest.mark.parametrize("delay", [1, math.inf])
async def test_with_a_delay_an_error_brings_the_backup_in_at_once(faults, rig, delay):
    rig = like(rig, retries=2)
    set_hedge_delay(rig.adapter, delay)
    faults.fail(rig.primary)
    assert await seconds_to_answer(rig) == 0
    assert rig.changes == [DOWN]


async def test_with_no_delay_a_provider_keeps_its_retries(faults, rig):
    rig = like(rig, retries=2)
    faults.fail(rig.primary, times=1)
    assert await rig.request()
    assert (faults.visits(rig.primary), faults.visits(rig.backup), rig.changes) == (2, 0, [])


@regression
async def test_a_plugins_own_timeouts_and_retries_do_not_hold_the_backup_up(faults, rig):
    rig = like(rig, retries=2)
    faults.call(rig.primary, lambda: fail_after(0.45 * rig.patience))
    assert await seconds_to_answer(rig) == rig.patience
    assert rig.changes == [DOWN]


@pytest.mark.parametrize("where", ["own task", "child task"])
async def test_a_provider_that_is_receiving_is_not_raced(faults, rig, where):
    async def receive():
        for _ in range(rig.timeout * 8):
            await settle(0.5)

    async def request():
        await (receive() if where == "own task" else asyncio.create_task(receive()))

    faults.call(rig.primary, request)
    assert await seconds_to_answer(rig) == rig.timeout * 4
    assert (faults.visits(rig.backup), rig.changes) == (0, [])


# Slow is not dead


async def test_two_slow_providers_give_the_first_ones_answer(faults, rig):
    faults.delay(rig.primary, rig.timeout + 1)
    faults.delay(rig.backup, rig.timeout + 1)
    for _ in range(5):
        assert await seconds_to_answer(rig) == rig.timeout + 1
    await settle()
    assert (rig.changes, faults.still_open, other_tasks()) == ([], [], set())


@pytest.mark.parametrize("backup", ["fail", "go_silent"])
async def test_a_slow_primary_outlasts_a_broken_backup(faults, rig, backup):
    faults.delay(rig.primary, 11 * rig.timeout)
    getattr(faults, backup)(rig.backup)
    assert await seconds_to_answer(rig) == 11 * rig.timeout
    assert DOWN not in rig.changes


@pytest.mark.parametrize("backup", ["fail", "go_silent"])
async def test_a_provider_that_was_only_slow_is_still_the_last_resort(faults, rig, backup):
    faults.delay(rig.primary, rig.timeout + 1)
    assert await rig.request()
    await settle(100)
    getattr(faults, backup)(rig.backup)
    assert await rig.request()
    assert dict(rig.changes).get("primary", True)


async def test_a_provider_that_is_too_slow_for_its_probe_is_still_the_last_resort(faults, rig):
    async def fail_and_then_be_slow():
        faults.delay(rig.primary, rig.timeout + 1)
        raise APIConnectionError

    faults.call(rig.primary, fail_and_then_be_slow)
    assert await rig.request()
    await settle(100)
    faults.fail(rig.backup)
    assert await seconds_to_answer(rig) == rig.timeout + 1


@regression
async def test_a_request_fails_after_twelve_timeouts(faults, rig):
    faults.go_silent(rig.primary)
    faults.go_silent(rig.backup)
    request = asyncio.gather(rig.request(), return_exceptions=True)
    [error] = await ends_within(12 * rig.timeout + 0.1, request)
    assert (isinstance(error, APIError), now() >= 12 * rig.timeout) == (True, True)
    assert rig.changes == [DOWN, ("backup", False)]


@pytest.mark.parametrize("delay", [None, 1])
@pytest.mark.parametrize("when", ["before the output", "during it"])
async def test_a_blocked_loop_is_not_the_providers_silence(faults, rig, when, delay):
    async def send_while_blocked():
        await settle(0.4)
        block_the_loop(3 * rig.timeout)
        await settle(0.1)

    set_hedge_delay(rig.adapter, delay)
    later = {"llm": "primary.chunk", "tts": "primary.frame", "stt": rig.primary}[rig.kind]
    faults.call(later if when == "during it" else rig.primary, send_while_blocked, times=1)
    assert await rig.request()
    assert (now() > 3 * rig.timeout, faults.visits(rig.backup), rig.changes) == (True, 0, [])


@pytest.mark.parametrize("event", ["metrics_collected", "error"])
@pytest.mark.parametrize("other", REQUESTS, ids="-".join)
async def test_a_request_that_a_handler_starts_is_no_part_of_the_race(faults, rig, other, event):
    rig, outside, started = like(rig, retries=1), Rig(faults, *other, names=("outside",)), []
    outside.adapter = outside.providers[0]
    faults.delay(f"outside.{outside.path}", 200)
    faults.fail(rig.primary, times=1)
    rig.providers[0].on(event, lambda _: started.append(asyncio.create_task(outside.request())))
    assert await rig.request()
    assert await asyncio.gather(*started) == [True]


# Who is marked down


@regression
async def test_a_provider_is_down_after_losing_three_times_in_a_row(faults, rig):
    set_hedge_delay(rig.adapter, 1)
    for seconds in (3, 3, 0, 3, 3):
        faults.delay(rig.primary, seconds)
        assert await seconds_to_answer(rig) == min(seconds, 1)
    assert rig.changes == []
    assert await seconds_to_answer(rig) == 1
    assert await seconds_to_answer(rig) == 0
    assert rig.changes == [DOWN]
    await settle(4)
    assert rig.changes == [DOWN, UP]


@regression
async def test_a_winner_is_used_even_if_another_request_has_marked_it_down(faults, rig):
    set_hedge_delay(rig.adapter, 1)
    faults.delay(rig.primary, 4.5)
    behaviours = [settle(2), fail_after(0.5)]
    faults.call(rig.backup, lambda: behaviours.pop(0), times=2)
    first = asyncio.create_task(seconds_to_answer(rig))
    await settle(0.1)
    assert await rig.request()
    assert (await first, rig.changes[:1]) == (3, [("backup", False)])


async def test_a_provider_that_is_listed_twice_is_asked_twice(faults):
    provider = fakes.LLM(faults)
    faults.fail("llm.request", times=1)
    answer = llm.FallbackAdapter([provider, provider]).chat(chat_ctx=llm.ChatContext.empty())
    assert (await answer.collect()).text == "All right then."


# One winner


@regression
async def test_usage_counts_every_request_once_and_the_adapter_names_the_winner(faults, rig):
    set_hedge_delay(rig.adapter, 1)
    metrics = events(rig.adapter, "metrics_collected")
    faults.delay(rig.primary, 3)
    assert await rig.request()
    await settle(5)
    assert sorted(m.label for m in metrics) == ["backup", "primary"]
    if rig.kind == "stt":
        assert [m.audio_duration for m in metrics] == [0.1, 0.1]
    else:
        assert {m.label: m.cancelled for m in metrics} == {"primary": True, "backup": False}
    if rig.kind == "tts":
        assert [m.characters_count for m in metrics] == [7, 7]
    if not before("1.6.10"):
        assert rig.adapter._active_instance.label == "backup"


@regression
async def test_a_backups_empty_transcript_waits_for_the_primary(faults):
    class Deaf(fakes.STT):
        async def _recognize_impl(self, buffer, **options):
            return await super()._recognize_impl(fakes.speech(""), **options)

    adapter = stt.FallbackAdapter([fakes.STT(faults), Deaf(faults, name="deaf")])
    set_hedge_delay(adapter, 1)
    faults.delay("stt.recognize", 3)
    assert (await adapter.recognize(fakes.speech("hi"))).alternatives[0].text == "hi"
    assert faults.visits("deaf.recognize") == 1
    faults.call("stt.recognize", lambda: fail_after(3))
    assert (await adapter.recognize(fakes.speech("hi"))).alternatives[0].text == ""
    assert faults.visits("deaf.recognize") == 2


@regression
@pytest.mark.parametrize("seconds", [0.5, 1.5])
async def test_an_interruption_ends_every_runner(faults, rig, seconds):
    set_hedge_delay(rig.adapter, 1)
    faults.hang(rig.primary)
    faults.hang(rig.backup)
    request = asyncio.create_task(rig.request())
    await settle(seconds)
    request.cancel()
    await asyncio.wait([request])
    assert (faults.still_open, other_tasks(), rig.changes) == ([], set(), [])
    await settle(30)
    assert faults.visits(rig.backup) == (seconds > 1)
    faults.recover(rig.backup)
    assert await seconds_to_answer(rig) == 1


@regression
@pytest.mark.parametrize("kind", ["llm", "tts"])
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_a_sessions_close_owns_every_runner(faults, kind, fault):
    rig = Rig(faults, kind, "stream" if kind == "tts" else "request")
    set_hedge_delay(rig.adapter, 1)
    session = fakes.offline_session(faults, **{kind: rig.adapter}, stt=None)
    await session.start(Agent(instructions=""))
    faults.hang(rig.primary)
    getattr(faults, fault)(rig.backup)
    session.generate_reply(user_input="hello")
    await settle(2)
    assert faults.visits(rig.backup) == 1
    await ends_within(0.1 if fault == "hang" else 25.5, session.aclose())
    late = [step.name for step in close_report(session).steps if step.outcome != "ok"]
    assert any(name.startswith("backup") for name in late) == (fault != "hang")
    assert len(other_tasks()) == (fault != "hang")


@pytest.mark.parametrize("seed", range(20))
async def test_a_reply_is_spoken_once_and_a_tool_runs_once_however_close_the_finish(faults, seed):
    rng, charges, names = random.Random(seed), [], ("a", "b", "c")

    class Model(fakes.LLM):
        async def _answer(self, chat_ctx, tools):
            paid = chat_ctx.items[-1].type == "function_call_output"
            return [f"Paid, says {self.label}." if paid else fakes.ToolCall("pay")]

    @function_tool
    async def pay():
        """Charge the card."""
        charges.append(now())
        return "paid"

    async def finish_together():
        await settle(math.ceil(now() / 4 + 1e-3) * 4 - now())
        for _ in range(rng.randrange(8)):
            await asyncio.sleep(0)

    brain = llm.FallbackAdapter([Model(faults, name=name) for name in names])
    voice = tts.FallbackAdapter([fakes.TTS(faults, name=name.upper()) for name in names])
    for adapter in (brain, voice):
        set_hedge_delay(adapter, rng.choice([0, 0.5, 1]))
    for name in names:
        faults.call(f"{name}.request", finish_together)
        faults.call(f"{name.upper()}.stream", finish_together)
    async with fakes.offline_session(faults, llm=brain, tts=voice, stt=None) as session:
        speaker, errors = session.output.audio, events(session, "error")
        await session.start(Agent(instructions="", tools=[pay]))
        for _ in range(4):
            await session.generate_reply(user_input="pay")
    said = [i.text_content for i in session.history.items if getattr(i, "role", "") == "assistant"]
    assert (len(charges), [text[:-2] for text in said]) == (4, ["Paid, says "] * 4)
    assert (speaker.played, errors) == (pytest.approx(4 * 0.3, abs=0.09), [])
    assert (faults.visits("b.request") > 0, faults.visits("B.stream") > 0) == (True, True)
    await settle()
    assert (other_tasks(), faults.still_open) == (set(), [])


@pytest.mark.parametrize("seed", range(10))
async def test_random_races_with_interruptions_leave_nothing(faults, rig, seed, caplog):
    rng, rig = random.Random(seed), like(rig, names=("primary", "backup", "third"))
    set_hedge_delay(rig.adapter, rng.choice([None, 0, 1]))

    async def behave():
        await settle(rng.choice([0, 0, 1, 2, rig.timeout, rig.timeout + 1]))
        if rng.random() < 0.2:
            raise APIConnectionError

    async def request():
        await settle(rng.randrange(60))
        task = asyncio.create_task(rig.request())
        if rng.random() < 0.3:
            await settle(rng.choice([0, 1, 2, rig.timeout]))
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            task.cancel()
        [answer] = await asyncio.gather(task, return_exceptions=True)
        assert answer is True or isinstance(answer, (APIError, asyncio.CancelledError))
        return answer is True

    for name in rig.names:
        faults.call(f"{name}.{rig.path}", behave)
    assert any(await asyncio.gather(*[request() for _ in range(30)]))
    await rig.adapter.aclose()
    await settle()
    for name in rig.names:
        states = [available for label, available in rig.changes if label == name]
        assert states == [n % 2 == 1 for n in range(len(states))]
    assert (other_tasks(), our_logs(caplog, 30)) == (set(), [])


@pytest.mark.skipif(sys.version_info < (3, 12), reason="added in Python 3.12")
@regression
async def test_the_race_is_the_same_with_eager_tasks(faults):
    rig = Rig(faults, "stt", "recognize")  # upstream's streams cannot start eagerly
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    set_hedge_delay(rig.adapter, 1)
    assert await seconds_to_answer(rig) == 0
    faults.hang(rig.primary, times=1)
    assert await seconds_to_answer(rig) == 1
    faults.fail(rig.primary, times=1)
    assert await seconds_to_answer(rig) == 0
    await settle()
    assert rig.changes == [DOWN, UP]


@pytest.mark.own_bug
@pytest.mark.parametrize(
    ("owner", "name"), [(Attempt, "observe"), (HealthReporter, "won"), (HealthReporter, "lost")]
)
async def test_a_bug_of_ours_costs_no_answer(faults, rig, monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    set_hedge_delay(rig.adapter, 1)
    faults.delay(rig.primary, 3)
    assert await ends_within(3.1, rig.request())
    assert "internal error in livekit-agents-hardened" in caplog.text


# The setting


@regression
@pytest.mark.parametrize(("text", "seconds"), [("1", 1), (" 0.5\r\n", 0.5), ('"2"', 2), ("", 4)])
async def test_the_delay_as_people_type_it(faults, monkeypatch, text, seconds):
    rig = Rig(faults, "llm", "request")
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", text)
    faults.go_silent(rig.primary)
    assert await seconds_to_answer(rig) == seconds


@regression
async def test_an_adapters_delay_wins_over_the_environment_until_it_is_undone(faults, monkeypatch):
    rig = Rig(faults, "llm", "request")
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "2")
    faults.go_silent(rig.primary)
    for given, seconds in [(0, 0), (None, 2)]:
        set_hedge_delay(rig.adapter, given)
        assert await seconds_to_answer(rig) == seconds


@pytest.mark.parametrize("text", ["abc", "-1", "nan", "1s", "0,5"])
async def test_a_bad_delay_warns_once_and_never_breaks_a_request(faults, monkeypatch, caplog, text):
    rig = Rig(faults, "llm", "request")
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", text)
    monkeypatch.setenv("LIVEKIT_HARDENED_STRICT", "1")
    faults.delay(rig.primary, 4)
    for _ in range(2):
        assert await seconds_to_answer(rig) == 4
    [warning] = our_logs(caplog, 30)
    assert f"HEDGE_DELAY={text!r} is not valid: it accepts seconds" in warning.getMessage()


def test_a_bad_delay_stops_the_import_in_strict_mode():
    result = python("-c", "import livekit.agents", HEDGE_DELAY="soon", STRICT="1")
    assert (result.returncode, "HEDGE_DELAY='soon' is not valid" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("1", TypeError), (True, TypeError)],
)
def test_a_bad_argument_raises(faults, value, error):
    with pytest.raises(error, match="seconds"):
        set_hedge_delay(Rig(faults, "llm", "request").adapter, value)


def test_only_an_adapter_has_a_delay(faults):
    with pytest.raises(TypeError, match="FallbackAdapter"):
        set_hedge_delay(fakes.LLM(faults), 1)
