"""Work that outlasts `drain`, at the default budgets."""

import asyncio
import contextlib
import dataclasses
import logging
import math

import pytest
from livekit.agents import Agent, AgentTask, RunContext, ToolError, function_tool, llm
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import before, ends_within, events, now, other_tasks, our_logs, python, reached, settle
from teardown.contract import BOUND, closes_in_time, late_work_ends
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


async def charging(faults, body, *, flags=llm.ToolFlag.NONE, toolset=None, **options):
    """A session whose `charge` tool has just begun to run `body(context)`."""

    @function_tool(flags=flags)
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
        (takes(59.9), {}),
        (takes(40), {"realtime": True}),
        (takes(40), {"flags": llm.ToolFlag.CANCELLABLE}),
        (takes(40), {"toolset": AsyncToolset}),
        (uninterruptible, {}),
        (with_its_own_timeout, {}),
        (lambda _: asyncio.shield(asyncio.sleep(40, "Paid.")), {}),
    ],
)
async def test_a_slow_tool_finishes_and_its_result_is_in_the_history(faults, body, options, drain):
    session = await charging(faults, body, **options)
    await closes_in_time(session, drain=drain)
    await late_work_ends(session)
    for history in (session.history, session.current_agent.chat_ctx):
        assert outputs(history)[-1] == ("Paid.", False)
        assert UNKNOWN not in outputs(history)
    assert step_named(session, "tool 'charge'").outcome == "ok"
    assert close_report(session).complete
    assert (faults.still_open, other_tasks()) == ([], set())


async def test_until_then_the_history_and_the_report_say_that_it_is_running(faults, caplog):
    caplog.set_level(logging.INFO)
    session, seen = await charging(faults, takes(40)), []
    executed = events(session, "function_tools_executed")
    session.on("close", lambda: seen.extend(outputs(session.history)))
    await closes_in_time(session)
    step = step_named(session, "tool 'charge'")
    assert seen == outputs(session.history) == [UNKNOWN]
    assert all(output.is_error for event in executed for output in event.function_call_outputs)
    assert (step.outcome, step.pending, step.location.function) == ("running", True, "charge")
    assert (close_report(session).complete, faults.still_open) == (False, ["crm"])

    for _ in range(4):  # each retry leaves it alone, and waits for it within `close`
        await ends_within(5.01, session.aclose())
    assert close_report(session).complete
    assert [output.output for output in executed[-1].function_call_outputs] == ["Paid."]
    assert outputs(session.history) == [("Paid.", False)]
    assert [(r.levelname, r.getMessage().split(":")[0]) for r in our_logs(caplog)] == [
        ("WARNING", "session close was degraded"),
        ("INFO", "late work has finished"),
    ]


async def test_a_late_tools_own_error_takes_the_place_of_ours(faults):
    async def declined(_):
        await settle(40)
        raise ToolError("Declined.")

    session = await charging(faults, declined)
    await closes_in_time(session)
    await late_work_ends(session)
    assert outputs(session.history) == [("Declined.", True)]


@pytest.mark.parametrize("reports_at", [0, 30])
async def test_a_tool_that_reports_progress_ends_with_its_result(faults, reports_at):
    async def body(context):
        await settle(reports_at)
        await context.update("Asking the bank.")
        return await asyncio.sleep(45 - reports_at, "Paid.")

    session = await charging(faults, body)
    await settle(5)
    await closes_in_time(session)
    await settle(10)
    assert outputs(session.history)[-1] == UNKNOWN
    await late_work_ends(session)
    assert outputs(session.history)[-1] == ("Paid.", False)
    assert (UNKNOWN in outputs(session.history), other_tasks()) == (False, set())


@regression
@pytest.mark.parametrize(("budget", "seconds"), [(None, 60), (TeardownBudget(8, 3), 8)])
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
    await closes_in_time(session)
    await late_work_ends(session)
    assert ended == [pytest.approx(began + seconds, abs=0.01)]
    assert outputs(session.history) == [UNKNOWN]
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


async def test_a_cancellable_background_tool_is_cancelled_when_the_rest_has_finished(faults):
    phone = Phone(faults)
    await phone.start()
    await phone.searching()
    faults.delay("agent.on_exit", 30)
    await closes_in_time(phone.session)
    assert faults.visits("agent.search_clean_up") == 0
    await settle(11)
    assert (faults.visits("agent.search_clean_up"), faults.still_open) == (1, [])


async def test_a_late_tool_keeps_its_mcp_server(faults):
    phone, answers = Phone(faults), []
    await phone.connect_mcp()

    async def ask_late():
        await settle(40)
        balance = llm.ToolContext(phone.session.tools).function_tools["balance"]
        answers.append(await balance({}))

    faults.call("agent.tool", ask_late)
    await phone.start()
    await calls("look_up")(phone)
    await reached(faults, "agent.tool")
    await closes_in_time(phone.session)
    await late_work_ends(phone.session)
    assert (len(answers), faults.still_open) == (1, [])


@pytest.mark.parametrize("asks_at", [0, 30])
async def test_a_late_on_exit_can_still_use_its_session_and_a_model(faults, asks_at):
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
    await closes_in_time(phone.session)
    await late_work_ends(phone.session)
    assert summaries == [("A fine call.", True)]
    assert (faults.still_open, close_report(phone.session).complete) == ([], True)
    await settle()
    with pytest.raises(RuntimeError):
        phone.session.say("Too late.")
    with pytest.raises(RuntimeError):
        _ = phone.agent.session


async def test_a_tool_gets_the_result_of_a_task_whose_on_exit_is_late(faults):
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
    await closes_in_time(session)
    await late_work_ends(session)
    assert outputs(session.history) == [("Paid with 4111.", False)]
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
    await settle(10)
    assert cleaned == [node]
    assert (close_report(session).complete, other_tasks()) == (True, set())


async def test_a_toolset_that_is_slow_to_close_finishes(faults):
    phone = Phone(faults)
    faults.delay("agent_tools.close", 40)
    await phone.start()
    await closes_in_time(phone.session)
    await late_work_ends(phone.session)
    assert (faults.visits("agent_tools.close"), faults.still_open) == (1, [])


@pytest.mark.parametrize("adapted", [False, True])
async def test_a_stream_that_a_hook_opens_for_a_task_is_that_tasks(faults, adapted):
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

    faults.call("agent.on_exit", hand_on)
    await phone.start()
    await ends_within(3, phone.session.aclose())
    assert await tasks[0] == "A fine call."
    assert (faults.still_open, close_report(phone.session).degraded) == ([], False)


async def test_a_restart_waits_for_late_work(faults):
    phone = Phone(faults)
    faults.delay("agent.on_exit", 40, times=1)
    await phone.start()
    await closes_in_time(phone.session)
    await ends_within(20, phone.session.start(phone.agent))
    assert now() >= 40
    assert {"agent_tools", "session_tools"} <= set(faults.still_open)
    await ends_within(BOUND, phone.session.aclose())
    assert faults.still_open == []


async def test_an_agent_and_its_toolset_can_serve_the_next_call_meanwhile(faults):
    @dataclasses.dataclass(init=False)  # which makes it unhashable
    class Saving(Caller):
        async def on_exit(self):
            await settle(30)
            saved_for.append(self.session.userdata)

    agent, saved_for = Saving(faults), []
    first, second = (offline_session(faults, userdata=name) for name in ("Alice", "Bob"))
    await first.start(agent)
    await closes_in_time(first)
    await second.start(agent)
    await late_work_ends(first)
    assert (saved_for, faults.visits("agent_tools.close")) == (["Alice"], 0)


async def test_a_late_tool_can_make_the_calls_that_it_could_on_stock(faults):
    async def body(context):
        await settle(25)
        context.disallow_interruptions()
        context.session.clear_user_turn()
        await context.session.commit_user_turn()
        return (await context.session.llm.chat(chat_ctx=llm.ChatContext()).collect()).text

    session = await charging(faults, body)
    await closes_in_time(session, drain=True)
    used = events(session, "metrics_collected")
    await late_work_ends(session)
    assert outputs(session.history) == [("All right then.", False)]
    assert [event.metrics.type for event in used] == ["llm_metrics"]


async def test_a_nested_tasks_late_tool_completes_it_before_the_parent_exits(faults):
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
    await closes_in_time(session, drain=True)
    await late_work_ends(session)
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
    await closes_in_time(phone.session)
    await late_work_ends(phone.session)
    assert ("session_tools" in open_then, faults.still_open) == (True, [])


async def test_a_toolset_with_an_aclose_of_its_own_stays_open_too(faults):
    session = await charging(faults, takes(40))
    crm = session.current_agent.tools[-1]
    crm.aclose = crm.aclose
    await closes_in_time(session)
    assert faults.still_open == ["crm"]
    await late_work_ends(session)
    assert faults.still_open == []


@pytest.mark.parametrize("node", ["tts_node", "transcription_node", "say"])
async def test_the_other_nodes_run_on_too(faults, node):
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
    await closes_in_time(session, drain=True)
    await late_work_ends(session)
    assert (finished, faults.still_open, other_tasks()) == ([node], [], set())


def test_the_faults_plugins_run_keeps_its_timeout(faults):
    async def main():
        session = await charging(faults, takes(1e6))
        set_teardown_budget(session, TeardownBudget(finish=math.inf))
        await session.aclose()
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        fakes.run(main(), timeout=30)


SCRIPT = """
import asyncio, sys
from livekit.agents import Agent
from livekit.plugins.faults import Faults, offline_session
from livekit_hardened import TeardownBudget, set_teardown_budget

closed = False

class Teller(Agent):
    async def on_exit(self):
        async def bank():
            while not closed:
                await asyncio.sleep(0.01)
            return await asyncio.sleep(0.1, "paid")

        print(await asyncio.create_task(bank()))

async def main():
    global closed
    session = offline_session(Faults(), session_close_transcript_timeout=0)
    set_teardown_budget(session, TeardownBudget(0, 0.5, finish=60))
    await session.start(Teller(instructions=""))
    await session.aclose()
    closed = True
    return "returned"

print(__import__(sys.argv[1]).run(main()))
"""


@pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
def test_a_plain_script_waits_for_late_work(runner):
    pytest.importorskip(runner)
    result = python("-c", SCRIPT, runner)
    assert (result.returncode, result.stdout.split()) == (0, ["paid", "returned"]), result.stderr


async def test_an_llm_node_that_a_draining_close_waits_for_runs_on(faults):
    """Some run a whole agent, tools included, before they say anything."""
    phone, finished = Phone(faults, agent=CustomNodes), []

    async def run_tools():
        finished.append(await asyncio.sleep(40, "booked"))

    faults.call("agent.llm_node", run_tools)
    await phone.start()
    await phone.reply()
    await reached(faults, "agent.llm_node")
    await closes_in_time(phone.session, drain=True)
    await late_work_ends(phone.session)
    assert (finished, faults.still_open, other_tasks()) == (["booked"], [], set())
