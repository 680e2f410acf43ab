"""Handoffs that fail, at each of their steps."""

import random
import sys

import pytest
from livekit.agents import CloseReason
from livekit.plugins import faults as fakes

from livekit_hardened import close_report
from midcall.turns import (
    Clerk,
    Errand,
    assert_answers,
    await_cancelled_task,
    awaiting,
    clash,
    outputs,
    returning,
    said,
    say,
    tool,
)
from support import ends_within, events, other_tasks, reached, settle


async def call(faults, agent, replies=(), *, realtime=False):
    options = {"llm": fakes.RealtimeModel(faults, replies)} if realtime else {}
    session = fakes.offline_session(faults, replies, **options)
    errors = events(session, "error")
    await session.start(agent)
    await settle()
    return session, errors


async def ends_cleanly(session, faults):
    await ends_within(10, session.aclose())
    await settle()
    assert faults.still_open == []
    assert other_tasks() == set()
    assert (report := close_report(session)) is None or not report.forced


def hooks(faults, name):
    return faults.visits(f"{name}.on_enter"), faults.visits(f"{name}.on_exit")


@pytest.mark.regression
@pytest.mark.parametrize("realtime", [False, True])
async def test_the_call_goes_back_to_the_agent_whose_tool_asked(faults, realtime):
    broken = Clerk(faults, "b", tools=[*clash(), fakes.Toolset(faults)])
    first = Clerk(faults, "a", tools=[returning("transfer", broken)])
    session, errors = await call(faults, first, [fakes.ToolCall("transfer")], realtime=realtime)
    await say(session, "billing please")
    await reached(faults, "toolset.setup")

    assert [event.source for event in errors] == [broken]
    assert (hooks(faults, "a"), hooks(faults, "b")) == ((2, 1), (0, 0))
    assert "toolset" not in faults.still_open
    assert sum(item.type == "agent_handoff" for item in session.history.items) == 3
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
@pytest.mark.parametrize("realtime", [False, True])
async def test_a_task_that_fails_to_start_raises_in_its_tool_and_the_model_replies(
    faults, realtime
):
    task = Errand(faults, "task", tools=clash())
    parent = Clerk(faults, "a", tools=[awaiting(task)])
    replies = [fakes.ToolCall("errand"), "That failed."]
    session, errors = await call(faults, parent, replies, realtime=realtime)
    await say(session, "go on")

    assert said(session.history) == ["go on", "That failed."]
    assert [output.is_error for output in outputs(session.history)] == [True]
    assert [event.source for event in errors] == [task]
    assert (hooks(faults, "a"), hooks(faults, "task")) == ((1, 0), (0, 0))
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
async def test_a_handoff_that_is_refused_at_once_leaves_the_agent_as_it_was(faults):
    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = True
    session, errors = await call(faults, first := Clerk(faults, "a"))
    options = {"allow_interruptions": False, "turn_detection": "realtime_llm"}
    session.update_agent(Clerk(faults, "b", llm=model, **options))
    await settle()

    assert [type(event.error.error) for event in errors] == [ValueError]
    assert session.current_agent is first
    assert hooks(faults, "a") == (1, 0)
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
async def test_a_handoff_queued_behind_a_failed_one_happens(faults):
    session, errors = await call(faults, Clerk(faults, "a"))
    session.update_agent(Clerk(faults, "b", tools=clash()))
    session.update_agent(last := Clerk(faults, "c"))
    await settle()
    assert (len(errors), hooks(faults, "c"), session.current_agent) == (1, (1, 0), last)
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression(until="1.6.7")
async def test_an_error_in_on_enter_does_not_fail_the_next_handoff(faults):
    session, errors = await call(faults, Clerk(faults, "a"))
    faults.fail("b.on_enter")
    for name in "bc":
        session.update_agent(Clerk(faults, name))
        await settle()
    assert (hooks(faults, "c"), errors) == ((1, 0), [])
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Task.cancelling()")
async def test_an_on_exit_that_awaits_a_cancelled_task_does_not_stop_the_handoff(faults):
    session, errors = await call(faults, first := Clerk(faults, "a"))
    faults.call("a.on_exit", await_cancelled_task)
    session.update_agent(Clerk(faults, "b"))
    await settle()
    assert (hooks(faults, "b"), [event.source for event in errors]) == ((1, 0), [first])
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
@pytest.mark.parametrize("to_task", [False, True])
async def test_a_connection_that_fails_to_close_does_not_stop_the_handoff(faults, to_task):
    following = (Errand if to_task else Clerk)(faults, "b")
    transfer = awaiting(following, "go") if to_task else returning("go", following)
    model = fakes.RealtimeModel(faults, [fakes.ToolCall("go")])
    first = Clerk(faults, "a", llm=model, tools=[transfer, fakes.Toolset(faults)])
    session, errors = await call(faults, first)
    faults.fail("realtime.close", times=1)
    await say(session, "go on")
    await reached(faults, "realtime.close")

    assert (hooks(faults, "b"), [event.source for event in errors]) == ((1, 0), [first])
    assert ("toolset" in faults.still_open) == to_task
    assert faults.still_open.count("vad") == 1
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
async def test_a_pause_that_fails_still_ends_with_the_parent_working(faults):
    model = fakes.RealtimeModel(faults, [fakes.ToolCall("errand")])
    model.capabilities.mutable_tools = False  # so the pause compares the two agents' tools
    task = Errand(faults, "task", llm=model, tools=clash())
    parent = Clerk(faults, "a", llm=model, tools=[awaiting(task)])
    session, errors = await call(faults, parent)
    await say(session, "go on")
    assert [event.source for event in errors] == [parent, task]
    await assert_answers(session)
    await ends_cleanly(session, faults)


async def fail_to_resume(faults, times, around=awaiting):
    task = Errand(faults, "task")
    model = fakes.RealtimeModel(faults, [fakes.ToolCall("errand")])
    session, errors = await call(faults, Clerk(faults, "a", llm=model, tools=[around(task)]))
    closes = events(session, "close")
    await say(session, "go on")
    faults.fail("realtime.open", times=times)
    task.complete("the result")
    await reached(faults, "realtime.open", 2)
    await settle(30)
    return session, [event.error.recoverable for event in errors], closes


@pytest.mark.regression
async def test_a_resume_is_tried_again_and_the_tasks_result_is_kept(faults):
    session, recoverable, closes = await fail_to_resume(faults, times=1)
    assert [output.output for output in outputs(session.history)] == ["the result"]
    assert (recoverable, closes) == ([True], [])
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
async def test_the_session_closes_if_the_parent_cannot_resume(faults):
    session, recoverable, closes = await fail_to_resume(faults, times=None)
    assert (recoverable, [event.reason for event in closes]) == ([True, False], [CloseReason.ERROR])
    await ends_cleanly(session, faults)


async def test_a_slow_tool_that_catches_the_error_can_hand_off_instead(faults):
    def rescuing(task):
        async def run():
            try:
                await task
            except Exception:
                await settle(10)
                task._old_agent.session.update_agent(Clerk(faults, "b"))

        return tool("errand", run)

    session, _, closes = await fail_to_resume(faults, times=None, around=rescuing)
    assert (hooks(faults, "b"), closes) == ((1, 0), [])
    await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
@pytest.mark.parametrize("rescue", [False, True])
async def test_with_no_agent_left_the_session_closes_unless_a_handler_hands_off(faults, rescue):
    session, errors = await call(faults, Clerk(faults, "a", llm=fakes.RealtimeModel(faults)))
    closes = events(session, "close")
    if rescue:
        session.on("error", lambda event: session.update_agent(Clerk(faults, "c")))
    faults.fail("realtime.open")
    session.update_agent(Clerk(faults, "b", tools=clash()))
    await settle(30)

    assert [event.error.recoverable for event in errors] == [False]
    assert [event.reason for event in closes] == ([] if rescue else [CloseReason.ERROR])
    if rescue:
        await assert_answers(session)
    await ends_cleanly(session, faults)


@pytest.mark.regression
async def test_an_on_enter_that_always_asks_for_the_broken_agent_does_not_loop(faults):
    session, errors = await call(faults, Clerk(faults, "a"))

    async def route():
        session.update_agent(Clerk(faults, "b", tools=clash()))

    faults.call("a.on_enter", route)
    await route()
    await settle()
    assert len(errors) == 4
    await assert_answers(session)
    session.update_agent(Clerk(faults, "c"))  # the same class, now that the caller has spoken
    await settle()
    assert hooks(faults, "c") == (1, 0)
    await ends_cleanly(session, faults)


async def test_a_first_agent_that_fails_to_start_still_raises_from_start(faults):
    session = fakes.offline_session(faults)
    errors = events(session, "error")
    with pytest.raises(ValueError, match="duplicate"):
        await session.start(Clerk(faults, "a", tools=clash()))
    assert errors == []


async def test_a_hang_up_during_a_failing_handoff_brings_nobody_back(faults):
    session, errors = await call(faults, Clerk(faults, "a"))
    faults.delay("toolset.setup", 3)
    session.update_agent(Clerk(faults, "b", tools=[*clash(), fakes.Toolset(faults)]))
    await reached(faults, "toolset.setup")
    await ends_cleanly(session, faults)
    assert (hooks(faults, "a"), errors) == ((1, 1), [])


@pytest.mark.regression
@pytest.mark.parametrize("seed", range(12))
async def test_any_run_of_handoffs_ends_with_a_working_agent(faults, seed):
    chance = random.Random(seed)
    session, errors = await call(faults, Clerk(faults, "0"), realtime=seed % 3 == 0)
    kinds = chance.sample([True, True, False, False, False], 5)
    for name, is_broken in enumerate(kinds, 1):
        faults.delay(f"{name}.on_exit", chance.choice([0, 1]))
        faults.delay(f"tools{name}.setup", chance.choice([0, 1]))
        tools = [fakes.Toolset(faults, name=f"tools{name}"), *(clash() if is_broken else ())]
        session.update_agent(Clerk(faults, str(name), tools=tools))
        if pause := chance.choice([0, 0.5, 3]):
            await settle(pause)
    await settle(30)

    assert len(errors) == 2
    assert session.current_agent.name == str(5 - kinds[::-1].index(False))
    await assert_answers(session)
    await ends_cleanly(session, faults)
    assert all(len(set(hooks(faults, name))) == 1 for name in range(6))
