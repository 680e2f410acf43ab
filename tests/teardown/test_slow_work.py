"""Work that outlasts `drain`, at the default budgets: the close waits for it, as on stock."""

import asyncio
import contextlib
import logging
import math

import pytest
from livekit.agents import Agent, AgentTask, RunContext, ToolError, function_tool, llm
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import before, ends_within, events, now, other_tasks, our_logs, reached, settle
from teardown.contract import BOUND, closes_in_time
from teardown.sites import Caller, CustomNodes, Phone, calls

regression = pytest.mark.regression
UNKNOWN = ("The call ended before this tool finished, so its outcome is unknown.", True)


def outputs(history):
    found = [item for item in history.items if item.type == "function_call_output"]
    made = [item.call_id for item in history.items if item.type == "function_call"]
    assert sorted(made) == sorted(item.call_id for item in found)
    return [(item.output, item.is_error) for item in found]


def step_named(session, name):
    [step] = [step for step in close_report(session).steps if step.name == name]
    return step


async def charging(faults, body, *, toolset=None, **options):
    """A session whose `charge` tool has just begun to run `body(context)`."""

    @function_tool
    async def charge(context: RunContext):
        """Charge the card."""
        await faults.at("charge")
        return await body(context)

    replies = [ToolCall("charge")]
    if options.pop("realtime", False):
        options["llm"] = fakes.RealtimeModel(faults, replies)
    tools = [toolset(id="bank", tools=[charge]) if toolset else charge]
    session = offline_session(faults, replies, **options)
    await session.start(Agent(instructions="", tools=[*tools, fakes.Toolset(faults, name="crm")]))
    visits = faults.visits("charge")
    session.generate_reply(user_input="Pay.")
    await reached(faults, "charge", times=visits + 1)
    await settle(0.01)
    return session


def takes(seconds):
    return lambda _: asyncio.sleep(seconds, "Paid.")


async def uninterruptible(context):
    context.disallow_interruptions()
    return await asyncio.sleep(40, "Paid.")


async def with_its_own_timeout(_):
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 30)
    return await asyncio.sleep(10, "Paid.")


@pytest.mark.parametrize("drain", [False, True])
@pytest.mark.parametrize(
    ("body", "options"),
    [
        (takes(40), {}),
        (takes(21), {}),
        (takes(117), {}),
        (takes(40), {"realtime": True}),
        (takes(40), {"toolset": AsyncToolset}),
        (uninterruptible, {}),
        (with_its_own_timeout, {}),
        (lambda _: asyncio.shield(asyncio.sleep(40, "Paid.")), {}),
    ],
)
async def test_a_slow_tool_finishes_and_its_result_is_in_the_history(faults, body, options, drain):
    session = await charging(faults, body, **options)
    at_close = []
    session.on("close", lambda: at_close.extend(outputs(session.history)))
    await closes_in_time(session, drain=drain, work=True)
    for results in (at_close, outputs(session.current_agent.chat_ctx)):
        assert results[-1] == ("Paid.", False)
        assert UNKNOWN not in results
    report = close_report(session)
    assert (report.complete, report.slow, report.degraded) == (True, True, False)
    assert (faults.still_open, other_tasks()) == ([], set())


async def test_a_slow_tools_own_error_is_in_the_history(faults):
    async def declined(_):
        await settle(40)
        raise ToolError("Declined.")

    session = await charging(faults, declined)
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == ("Declined.", True)


@regression
@pytest.mark.parametrize(
    ("budget", "seconds"), [(None, 120), (TeardownBudget(8, 3), 8), (TeardownBudget(finish=20), 20)]
)
async def test_a_tool_that_never_returns_is_cancelled_and_recorded(faults, caplog, budget, seconds):
    ended = []

    async def for_ever(_):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(now())

    session = await charging(faults, for_ever)
    if budget:
        set_teardown_budget(session, budget)
    began = now()
    await closes_in_time(session, work=True)
    assert ended == [pytest.approx(began + seconds, abs=0.01)]
    assert now() - began <= seconds + 5.5
    assert outputs(session.history)[-1] == UNKNOWN
    assert "tool 'charge': cancelled" in our_logs(caplog)[-1].getMessage()
    assert (close_report(session).complete, faults.still_open, other_tasks()) == (True, [], set())


@regression
async def test_a_background_tool_that_a_healthy_close_cancels_is_no_success(faults):
    phone = Phone(faults)
    await phone.start()
    await phone.searching()
    await settle(5)
    await ends_within(3, phone.session.aclose())
    assert outputs(phone.session.history)[-1] == UNKNOWN


async def test_a_slow_tool_keeps_its_mcp_server(faults):
    phone, answers = Phone(faults), []
    await phone.connect_mcp()

    async def ask_slowly():
        await settle(40)
        balance = llm.ToolContext(phone.session.tools).function_tools["balance"]
        answers.append(await balance({}))

    faults.call("agent.tool", ask_slowly)
    await phone.start()
    await calls("look_up")(phone)
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session, work=True)
    assert (len(answers), faults.still_open) == (1, [])


@pytest.mark.parametrize("asks_at", [0, 30])
async def test_a_slow_on_exit_can_still_use_its_session_and_a_model(faults, asks_at):
    summaries = []
    summariser = fakes.LLM(faults, ["A fine call."], name="summariser")
    faults.delay("summariser.request", 40 - asks_at)

    class Summarising(Caller):
        async def on_exit(self):
            await settle(asks_at)
            async with summariser.chat(chat_ctx=self.session.history) as stream:
                words = [chunk.delta.content async for chunk in stream]
            self.session.interrupt()
            await self.session.say("Goodbye.")
            await self.session.generate_reply(instructions="Thank them.")
            summaries.append(("".join(words), self.session.room_io.room is phone.room))

    phone = Phone(faults, agent=Summarising)
    await phone.start_in_a_room()
    await closes_in_time(phone.session, work=True)
    assert summaries == [("A fine call.", True)]
    assert (faults.still_open, close_report(phone.session).complete) == ([], True)
    await settle()
    with pytest.raises(RuntimeError):
        phone.session.say("Too late.")
    with pytest.raises(RuntimeError):
        _ = phone.agent.session


async def test_a_tool_gets_the_result_of_a_task_whose_on_exit_is_slow(faults):
    class CollectCard(AgentTask):
        async def on_enter(self):
            self.complete("4111")

        async def on_exit(self):
            await faults.at("card.on_exit")
            await settle(35)

    async def body(_):
        return f"Paid with {await CollectCard(instructions='')}."

    session = await charging(faults, body)
    await reached(faults, "card.on_exit")
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == ("Paid with 4111.", False)
    assert (faults.still_open, other_tasks()) == ([], set())


@pytest.mark.parametrize(
    "budget", [None, TeardownBudget(math.inf, math.inf), TeardownBudget(20, 5)]
)
@pytest.mark.parametrize("node", ["llm_node", "tts_node", "say"])
async def test_a_nodes_slow_clean_up_finishes(faults, node, budget):
    cleaned = []

    async def slow_to_end(output):
        try:
            yield output
            await faults.at("node")
            await asyncio.Event().wait()
        finally:
            await settle(8)
            cleaned.append(node)

    agent = Agent(instructions="")
    if node != "say":
        output = "Hello there." if node == "llm_node" else fakes.speech("hello")
        setattr(agent, node, lambda *_: slow_to_end(output))
    session = offline_session(faults, session_close_transcript_timeout=0)
    if budget:
        set_teardown_budget(session, budget)
    await session.start(agent)
    if node == "say":
        session.say(slow_to_end("Hello there."))
    else:
        session.generate_reply(user_input="hello")
    await reached(faults, "node")
    await closes_in_time(session)
    assert cleaned == [node]
    assert (close_report(session).complete, other_tasks()) == (True, set())


async def test_a_toolset_that_is_slow_to_close_finishes(faults):
    phone = Phone(faults)
    faults.delay("agent_tools.close", 40)
    await phone.start()
    await closes_in_time(phone.session, work=True)
    assert (faults.visits("agent_tools.close"), faults.still_open) == (1, [])


@pytest.mark.parametrize("point", ["agent.on_exit", "agent_tools.setup"])
@pytest.mark.parametrize("adapted", [False, True])
async def test_a_stream_that_a_hook_opens_for_a_task_is_that_tasks(faults, adapted, point):
    phone, tasks = Phone(faults), []
    model = fakes.LLM(faults, ["A fine call."], name="summariser")
    model = llm.FallbackAdapter([model], attempt_timeout=200) if adapted else model
    faults.delay("summariser.request", 100)

    async def read(stack, stream):
        async with stack:
            return "".join([chunk.delta.content async for chunk in stream])

    async def hand_on():
        stack = contextlib.AsyncExitStack()
        stream = await stack.enter_async_context(model.chat(chat_ctx=llm.ChatContext.empty()))
        tasks.append(asyncio.create_task(read(stack, stream)))

    faults.call(point, hand_on)
    await phone.start()
    await ends_within(3, phone.session.aclose())
    assert await tasks[0] == "A fine call."
    assert (faults.still_open, close_report(phone.session).degraded) == ([], False)


async def test_a_nested_tasks_slow_tool_completes_it_before_the_parent_exits(faults):
    order = []

    class CollectCard(AgentTask):
        async def on_enter(self):
            self.session.generate_reply(user_input="4111")

        @function_tool
        async def verify(self):
            """Verify the card."""
            await faults.at("verify")
            order.append(await asyncio.sleep(30, "verified"))
            self.complete("4111")

    async def body(_):
        model = fakes.LLM(faults, [ToolCall("verify")])
        return f"Paid with {await CollectCard(instructions='', llm=model)}."

    session = await charging(faults, body)
    await reached(faults, "verify")
    teller = session.current_agent._old_agent

    class Saving(Agent):
        async def on_exit(self):
            order.append("on_exit")

    teller.__class__ = Saving
    await closes_in_time(session, drain=True, work=True)
    if not before("1.8.9"):  # older releases cancel the task at once
        assert ("Paid with 4111.", False) in outputs(session.history)
    assert order == ["verified", "on_exit"]
    assert (faults.still_open, other_tasks()) == ([], set())


async def test_the_sessions_toolsets_outlast_the_agents(faults):
    phone, open_then = Phone(faults), []

    async def save_notes():
        await settle(30)
        open_then.extend(faults.still_open)

    faults.call("agent_tools.close", save_notes)
    await phone.start()
    await closes_in_time(phone.session, work=True)
    assert ("session_tools" in open_then, faults.still_open) == (True, [])


@pytest.mark.parametrize("node", ["tts_node", "transcription_node", "say"])
async def test_the_other_nodes_finish_too(faults, node):
    finished = []

    async def work_after(source):
        async for item in source:
            yield item
        finished.append(await asyncio.sleep(30, node))

    async def words():
        yield "One moment."

    agent, session = Agent(instructions=""), offline_session(faults)
    if node != "say":
        setattr(agent, node, lambda *args: work_after(getattr(Agent.default, node)(agent, *args)))
    await session.start(agent)
    session.say(work_after(words()) if node == "say" else "One moment.")
    await closes_in_time(session, drain=True, work=True)
    assert (finished, faults.still_open, other_tasks()) == ([node], [], set())


async def test_an_llm_node_that_a_draining_close_waits_for_finishes(faults):
    """Some run a whole agent, tools included, before they say anything."""
    phone, finished = Phone(faults, agent=CustomNodes), []

    async def run_tools():
        finished.append(await asyncio.sleep(40, "booked"))

    faults.call("agent.llm_node", run_tools)
    await phone.start()
    await phone.reply()
    await reached(faults, "agent.llm_node")
    await closes_in_time(phone.session, drain=True, work=True)
    assert (finished, faults.still_open, other_tasks()) == (["booked"], [], set())


async def test_slow_work_gets_one_warning_with_its_line(faults, caplog):
    session, began = await charging(faults, takes(70)), now()
    executed = events(session, "function_tools_executed")
    session.shutdown()
    await settle(19.9)
    assert our_logs(caplog) == []
    await session.aclose()
    [warning] = our_logs(caplog)
    step = step_named(session, "tool 'charge'")
    assert (step.outcome, step.location.function, now() - began > 70) == ("ok", "charge", True)
    assert warning.levelno == logging.WARNING
    assert (
        warning.getMessage()
        == f"{step.name} is still running 20 s into the close, at {step.location}"
    )
    assert len(executed) == 1


async def test_code_after_async_with_finds_the_charge_paid(faults):
    client = {"open": True}

    async def body(_):
        await settle(25)
        return "Paid." if client["open"] else "The client was closed."

    async with await charging(faults, body) as session:
        pass
    client["open"] = False
    assert outputs(session.history)[-1] == ("Paid.", False)


@pytest.mark.parametrize("reports_at", [0, 30])
async def test_a_tool_that_reports_progress_ends_with_its_result(faults, reports_at):
    async def body(context):
        await settle(reports_at)
        await context.update("Asking the bank.")
        return await asyncio.sleep(45 - reports_at, "Paid.")

    session = await charging(faults, body)
    await settle(5)
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == ("Paid.", False)
    assert (UNKNOWN in outputs(session.history), other_tasks()) == (False, set())


async def test_a_tool_that_ignores_its_cancellation_has_one_result_in_the_end(faults):
    async def body(context):
        await context.update("Asking the bank.")
        await faults.at("bank")
        return "Paid."

    faults.swallow_cancellation("bank")
    session = await charging(faults, body)
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == UNKNOWN
    faults.recover()
    await settle()
    assert (outputs(session.history)[-1], len(outputs(session.history))) == (("Paid.", False), 2)


async def test_a_toolset_with_an_aclose_of_its_own_is_waited_for_too(faults):
    saved, crm = [], llm.Toolset(id="crm")

    async def save():
        saved.append(await asyncio.sleep(40, len(closes)))

    crm.aclose = save
    session = offline_session(faults, tools=[crm])
    closes = events(session, "close")
    await session.start(Agent(instructions=""))
    await closes_in_time(session, work=True)
    assert saved == [0]


@regression
async def test_a_stuck_provider_costs_no_more_after_slow_work(faults):
    session, began = await charging(faults, takes(50)), now()
    faults.hang("stt.close")
    await ends_within(50 + BOUND, session.aclose())
    assert now() - began >= 50 + 19
    assert outputs(session.history)[-1] == ("Paid.", False)


@regression
async def test_work_that_comes_after_a_stuck_provider_still_has_its_time(faults):
    phone, saved = Phone(faults), []

    async def save():
        saved.append(await asyncio.sleep(40, len(phone.closes)))

    faults.hang("stt.close")
    faults.call("agent_tools.close", save)
    await phone.start()
    await ends_within(40 + BOUND, phone.session.aclose())
    assert (saved, faults.still_open) == ([0], ["stt"])


@regression
@pytest.mark.parametrize("point", ["tts.frame", "audio_output.frame"])
async def test_a_hook_whose_goodbye_is_stuck_goes_on_without_it(faults, point):
    phone, saved = Phone(faults), []

    async def say_goodbye_and_save():
        await phone.session.say("Thank you.")
        await phone.session.say("Goodbye.")
        saved.append(await asyncio.sleep(30, len(phone.closes)))

    faults.call("agent.on_exit", say_goodbye_and_save)
    await phone.start()
    faults.hang(point)
    await ends_within(30 + BOUND, phone.session.aclose())
    assert faults.visits(point)
    assert (saved, faults.still_open, other_tasks()) == ([0], [], set())


@regression
async def test_a_cancellable_background_tool_does_not_excuse_a_stuck_provider(faults):
    phone = Phone(faults)
    await phone.start()
    await phone.searching()
    await settle(5)
    faults.hang("tts.frame")
    await phone.goodbye()
    await closes_in_time(phone.session, drain=True)
    assert faults.visits("agent.search_clean_up") == 1


async def test_a_tool_that_speaks_in_another_session_is_at_work(faults):
    supervisor = offline_session(faults, tts=fakes.TTS(faults, name="other"))
    await supervisor.start(Agent(instructions=""))

    async def brief_the_supervisor(_):
        return "Cut." if (await supervisor.say("word " * 400)).interrupted else "Briefed."

    session = await charging(faults, brief_the_supervisor)
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == ("Briefed.", False)
    assert not close_report(session).forced


@regression
async def test_a_request_that_begins_after_the_limit_is_cancelled_and_not_answered(faults):
    verdicts = []

    async def body(context):
        try:
            await asyncio.Event().wait()
        finally:
            faults.hang("llm.request")
            verdicts.append(await context.session.llm.chat(chat_ctx=llm.ChatContext()).collect())

    session = await charging(faults, body)
    await closes_in_time(session, work=True)
    assert (faults.visits("llm.request") > 1, verdicts) == (True, [])


async def test_a_result_outlives_a_reply_that_upstream_cancels(faults):
    """It does so 5 s after an interruption, if the tool began while the reply was under way."""
    faults.delay("llm.disconnect", 1)
    session = await charging(faults, takes(30))
    await closes_in_time(session, work=True)
    assert outputs(session.history)[-1] == ("Paid.", False)
