"""Every way a close begins, and closes that meet a start."""

import asyncio
import math

import pytest
from livekit import rtc
from livekit.agents import APIConnectionError, CloseReason, room_io
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session
from livekit.rtc._proto import participant_pb2

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import ends_within, now, other_tasks, reached, settle
from teardown.contract import WORK_BOUND, assert_nothing_left, closes_in_time
from teardown.sites import Caller, CustomNodes, Phone

regression = pytest.mark.regression


async def stuck_in_a_tool(faults):
    faults.hang("agent.tool")
    phone = Phone(faults)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    return phone


@regression
async def test_async_with_is_bounded(faults):
    phone = await stuck_in_a_tool(faults)

    async def leave():
        async with phone.session:
            pass

    await ends_within(WORK_BOUND, leave())
    await assert_nothing_left(phone)


@regression
async def test_a_departing_participant_is_bounded(faults, monkeypatch):
    phone = Phone(faults)
    await phone.start_in_a_room()
    info = participant_pb2.ParticipantInfo(
        identity="caller", disconnect_reason=rtc.DisconnectReason.CLIENT_INITIATED
    )
    caller = rtc.RemoteParticipant(participant_pb2.OwnedParticipant(info=info))
    monkeypatch.setattr(room_io.RoomIO, "linked_participant", caller)
    faults.hang("agent.on_exit")
    phone.room.emit("participant_disconnected", caller)
    await reached(faults, "agent.on_exit")
    await settle(WORK_BOUND)
    await assert_nothing_left(phone)
    assert phone.closes[0].reason == CloseReason.PARTICIPANT_DISCONNECTED


@regression
async def test_an_mcp_call_that_is_never_answered_is_bounded(faults):
    phone = Phone(faults)
    await phone.connect_mcp()
    await phone.start()
    faults.go_silent("mcp.call")
    await phone.reply(ToolCall("balance"))
    await reached(faults, "mcp.call")
    await closes_in_time(phone.session, work=True)
    await assert_nothing_left(phone)
    assert "tool 'balance': cancelled" in str(close_report(phone.session))


async def test_a_close_for_an_error_does_not_count_itself_as_work(faults):
    faults.fail("llm.request", APIConnectionError(retryable=False))
    limits = SessionConnectOptions(max_unrecoverable_errors=0)
    session = offline_session(faults, conn_options=limits)
    await session.start(Caller(faults))
    faults.delay("agent.on_exit", 1)
    session.generate_reply(user_input="hello")
    await reached(faults, "agent.on_exit")
    closing = session._closing_task  # applications await it, for want of a public way
    await settle(5)
    assert closing.done()
    assert not closing.cancelled()


@regression
async def test_cancelling_a_stuck_close_and_calling_again_finishes_it(faults):
    phone = await stuck_in_a_tool(faults)
    first = asyncio.create_task(phone.session.aclose())
    await settle(10)
    first.cancel()
    await settle(0.1)
    await ends_within(WORK_BOUND - 10, phone.session.aclose())
    await assert_nothing_left(phone)


@regression
async def test_a_captured_run_that_is_stuck_ends(faults):
    phone = Phone(faults)

    async def greet_and_hang():
        phone.session.say("Hello.")
        await asyncio.Event().wait()

    faults.call("agent.on_enter", greet_and_hang)
    faults.hang("tts.frame")
    starting = asyncio.create_task(phone.session.start(phone.agent, capture_run=True))
    await reached(faults, "tts.frame")
    await closes_in_time(phone.session, work=True)
    await ends_within(0.1, asyncio.gather(starting, return_exceptions=True))
    await assert_nothing_left(phone)


async def test_start_during_a_close_waits_for_it(faults):
    phone = await stuck_in_a_tool(faults)
    phone.session.shutdown()
    await settle()
    await ends_within(WORK_BOUND, phone.session.start(Caller(faults, "next")))
    assert len(phone.closes) == 1
    assert close_report(phone.session).forced
    await phone.session.generate_reply(user_input="hello")
    phone.session.shutdown()
    await settle(5)
    assert len(phone.closes) == 2
    assert not close_report(phone.session).degraded


@pytest.mark.parametrize("point", ["agent.on_exit", "realtime.close", "next_tools.setup"])
async def test_a_handoff_that_wakes_after_a_restart_changes_nothing(faults, point):
    phone = Phone(faults, realtime=True)
    session = phone.session
    await phone.start()
    faults.swallow_cancellation(point, times=1)
    session.update_agent(Caller(faults, "next", llm=fakes.RealtimeModel(faults, name="other")))
    await reached(faults, point)
    await closes_in_time(session, work=True)

    await session.start(phone.agent)
    faults.recover()
    await settle()
    assert session.current_agent is phone.agent
    assert phone.agent.session is session
    assert (await session.generate_reply(user_input="hello")).chat_items
    await closes_in_time(session)
    assert len(phone.closes) == 2
    assert other_tasks() == set()


async def test_what_one_call_could_not_release_is_retried_after_a_restart(faults):
    phone = Phone(faults)
    await phone.start()
    faults.fail("stt.close", times=1)
    await phone.session.aclose()
    assert faults.still_open == ["stt"]
    await phone.session.start(phone.agent)
    await settle()
    await phone.session.aclose()
    assert faults.still_open == []


async def test_closing_a_session_that_never_started_does_nothing(faults):
    phone = Phone(faults)
    await phone.session.aclose()
    assert phone.closes == []
    assert close_report(phone.session) is None


async def through_a_task_group(closing):
    async with asyncio.TaskGroup() as group:
        group.create_task(closing)


@pytest.mark.parametrize(
    "through",
    [
        pytest.param(asyncio.create_task, id="task"),
        pytest.param(lambda closing: asyncio.wait_for(closing, 100), id="wait_for"),
        pytest.param(asyncio.gather, id="gather"),
        pytest.param(asyncio.shield, id="shield"),
        pytest.param(lambda closing: asyncio.wait([asyncio.create_task(closing)]), id="wait"),
        *([through_a_task_group] if hasattr(asyncio, "TaskGroup") else []),
    ],
)
async def test_a_hook_may_await_aclose_through_another_task(faults, through):
    phone = Phone(faults)
    await phone.start()
    faults.call("agent.on_exit", lambda: through(phone.session.aclose()))
    await ends_within(3, phone.session.aclose())
    await assert_nothing_left(phone)


async def test_a_task_that_a_tool_only_started_waits_for_the_whole_close(faults):
    phone, tasks = Phone(faults), []

    async def hang_up():
        await phone.session.aclose()
        return len(phone.closes)

    async def start_hanging_up():
        tasks.append(asyncio.create_task(hang_up()))
        await settle()

    faults.call("agent.tool", start_hanging_up)
    await phone.start()
    await phone.reply(ToolCall("look_up"))
    await reached(faults, "agent.tool")
    assert await tasks[0] == 1


async def test_a_close_from_inside_start_has_the_whole_budget(faults, drain_given):
    phone = Phone(faults)

    async def end_the_call_and_hang():
        phone.session.say("Goodbye.")
        phone.session.shutdown()
        await asyncio.Event().wait()

    faults.call("agent.on_enter", end_the_call_and_hang)
    faults.delay("agent_tools.close", 0.4)
    open_at_close = []
    phone.session.on("close", lambda: open_at_close.extend(faults.still_open))
    await asyncio.gather(phone.session.start(phone.agent, capture_run=True), return_exceptions=True)
    await closes_in_time(phone.session)
    assert (len(phone.closes), open_at_close) == (1, [])


async def test_a_close_cancelled_before_it_ran_can_be_begun_again(faults):
    phone = Phone(faults)
    await phone.start()
    tasks = other_tasks()
    phone.session.shutdown()
    await asyncio.sleep(0)
    for task in other_tasks() - tasks:
        task.cancel()
    await settle()
    await closes_in_time(phone.session)
    await assert_nothing_left(phone)


async def test_a_hook_that_awaits_a_task_that_awaits_aclose_is_freed(faults):
    phone = Phone(faults)

    async def hang_up():
        await phone.session.aclose()

    await phone.start()
    faults.call("agent.on_exit", lambda: asyncio.create_task(hang_up()))
    await ends_within(6, phone.session.aclose())
    await assert_nothing_left(phone)


@pytest.mark.parametrize(("drain", "close"), [(0, 0), (0, 1), (1, 0), (0.3, 0.2), (45, 30)])
async def test_any_budget_is_kept_with_everything_stuck(faults, drain, close):
    phone = await stuck_in_a_tool(faults)
    for point in ("agent.on_exit", "stt.close", "vad.close", "agent_tools.close", "inner.close"):
        faults.swallow_cancellation(point)
    set_teardown_budget(phone.session, TeardownBudget(drain, close))
    began = now()
    await ends_within(drain + close + 0.5, phone.session.aclose())
    assert now() - began >= drain
    assert len(phone.closes) == 1
    assert faults.still_open == ["agent_tools", "inner", "stt", "vad"]


async def test_an_infinite_drain_waits_as_upstream_does(faults):
    phone = await stuck_in_a_tool(faults)
    set_teardown_budget(phone.session, TeardownBudget(drain=math.inf))
    closing = asyncio.create_task(phone.session.aclose())
    await settle(1000)
    assert not closing.done()
    faults.recover()
    await ends_within(5, closing)
    await assert_nothing_left(phone)


async def test_an_infinite_close_cancels_work_and_waits_for_releases(faults):
    phone = await stuck_in_a_tool(faults)
    faults.delay("agent_tools.close", 500)
    set_teardown_budget(phone.session, TeardownBudget(1, math.inf))
    await ends_within(510, phone.session.aclose())
    await assert_nothing_left(phone)


@regression
async def test_upstreams_close_goes_on_past_a_task_that_will_not_die(faults, drain_given):
    phone, open_at_close = Phone(faults, agent=CustomNodes), []
    phone.session.on("close", lambda: open_at_close.extend(faults.still_open))
    await phone.start()
    faults.swallow_cancellation("agent.stt_node")
    await closes_in_time(phone.session)
    assert (faults.visits("agent.stt_node"), open_at_close) == (1, [])


@regression
async def test_the_close_does_not_wait_for_a_lock_that_a_stuck_handoff_holds(faults):
    phone = Phone(faults, realtime=True)
    await phone.start()
    faults.swallow_cancellation("realtime.close")
    phone.session.update_agent(
        Caller(faults, "next", llm=fakes.RealtimeModel(faults, name="other"))
    )
    await reached(faults, "realtime.close")
    await closes_in_time(phone.session)
    assert faults.still_open == ["realtime"]
    closed = [step for step in close_report(phone.session).steps if step.name == "close Caller"]
    assert {step.outcome for step in closed} == {"ok"}


async def test_a_lagging_loop_fails_no_healthy_step(faults):
    """Each turn of the loop takes 10 ms, as when hundreds of sessions close at once."""
    phone, clock = Phone(faults), asyncio.get_running_loop()._clock

    async def lag():
        while True:
            clock.now += 0.01
            await asyncio.sleep(0)

    await phone.start()
    set_teardown_budget(phone.session, TeardownBudget(0, 0))
    lagging, open_at_close = asyncio.create_task(lag()), []
    phone.session.on("close", lambda: open_at_close.extend(faults.still_open))
    await phone.session.aclose()
    lagging.cancel()
    assert (len(phone.closes), open_at_close) == (1, [])
    assert [s for s in close_report(phone.session).steps if s.outcome == "timed_out"] == []


@regression
async def test_the_waits_of_a_queued_speech_whose_task_was_cancelled_end_with_the_close(faults):
    phone = Phone(faults)
    await phone.start()
    phone.session.say("This plays first, and takes a while.")
    await settle(0.1)
    before = asyncio.all_tasks()
    phone.session.say("This waits its turn.")
    [speech] = asyncio.all_tasks() - before
    await settle(0.1)
    speech.cancel()
    await asyncio.wait([speech])
    orphans = [
        task
        for task in asyncio.all_tasks() - before
        if task.get_coro().__name__ == "_wait_for_authorization"
    ]
    assert orphans
    await closes_in_time(phone.session)
    assert all(task.done() for task in orphans)


async def test_a_close_that_is_queued_behind_a_restart_closes_that(faults):
    phone = Phone(faults)
    await phone.start()
    faults.delay("agent.on_exit", 5)
    session = phone.session
    await asyncio.gather(session.aclose(), session.start(Caller(faults, "next")), session.aclose())
    assert (len(phone.closes), faults.still_open) == (2, [])


@regression
async def test_a_stuck_nested_task_leaves_its_parent_time_to_release(faults):
    phone = Phone(faults)
    await phone.start()
    await phone.delegated()
    faults.hang("task.on_exit")
    faults.delay("agent_tools.close", 2)
    await closes_in_time(phone.session, work=True)
    assert faults.visits("task.on_exit") == faults.visits("agent_tools.close") == 1
    await assert_nothing_left(phone)
