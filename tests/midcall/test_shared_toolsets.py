"""Toolsets and MCP servers that several open agents hold."""

import asyncio
import os
import random
import sys

import pytest
from livekit.agents import RunContext, function_tool, llm
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.agents.llm.tool_context import ToolFlag
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall

from call_rig import said, say
from livekit_hardened import close_report
from midcall.turns import Clerk, Errand, awaiting, clash, outputs, tool
from support import ROOT, reached, settle


def uses(faults, name="toolset"):
    return faults.visits(f"{name}.setup"), faults.visits(f"{name}.close")


async def in_task(faults, task_tools, parent_tools, replies=(), **options):
    task = Errand(faults, "task", tools=task_tools)
    session = fakes.offline_session(faults, [ToolCall("errand"), *replies], **options)
    await session.start(Clerk(faults, "a", tools=[awaiting(task), *parent_tools]))
    await say(session, "go on")
    await reached(faults, "task.on_enter")
    return session, task


@pytest.mark.regression
@pytest.mark.real_time
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shared", ["toolset", "server", "session"])
async def test_the_parents_mcp_tools_work_after_the_task(faults, tmp_path, shared):
    from livekit.agents import mcp

    pid = tmp_path / "pid"
    arguments = ["-S", str(ROOT / "tests/mcp_server.py"), str(pid)]
    server = mcp.MCPServerStdio(sys.executable, arguments, client_session_timeout_seconds=60)
    first, second = (mcp.MCPToolset(id=name, mcp_server=server) for name in "ab")
    parent_tools, task_tools = {"toolset": ([first],) * 2, "server": ([first], [second])}.get(
        shared, ([], [])
    )
    options = {"mcp_servers": [server]} if shared == "session" else {}
    task = Errand(faults, "task", tools=task_tools)

    async def finish():
        task.complete("done")

    faults.call("task.on_enter", finish)
    replies = [ToolCall("errand"), "Back.", ToolCall("balance")]
    session = fakes.offline_session(faults, replies, session_close_transcript_timeout=0, **options)
    session.output.audio = None
    await session.start(Clerk(faults, "a", tools=[awaiting(task), *parent_tools]))
    process = int(pid.read_text())
    for words in ("go on", "my balance"):
        await session.generate_reply(user_input=words)
    await session.aclose()

    assert "42 euros" in outputs(session.history)[-1].output
    assert int(pid.read_text()) == process
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


@pytest.mark.regression
@pytest.mark.parametrize("drain", [False, True])
async def test_a_hang_up_inside_the_task_closes_each_once(faults, drain):
    shared, own = fakes.Toolset(faults), fakes.Toolset(faults, name="own")
    session, _ = await in_task(faults, [shared, own], [shared])
    session.shutdown(drain=drain)
    await settle(30)
    assert uses(faults) == uses(faults, "own") == (1, 1)
    assert close_report(session).complete


@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("drain", [False, True])
@pytest.mark.parametrize("fate", ["starts", "cannot start", "is given up", "raises", "is replaced"])
async def test_set_ups_and_closes_pair_up_whatever_becomes_of_the_task(
    faults, fate, drain, in_hook
):
    async def ask():
        if fate == "is given up":
            asyncio.get_running_loop().call_later(1, asyncio.current_task().cancel)
        await task

    shared, own = fakes.Toolset(faults), fakes.Toolset(faults, name="own")
    task = Errand(faults, "task", tools=[shared, own, *(clash() if fate == "cannot start" else ())])
    faults.delay("own.setup", 2)
    faults.fail("task.on_enter", times=int(fate == "raises"))
    faults.call("a.on_enter", ask, times=int(in_hook))
    session = fakes.offline_session(faults, [ToolCall("errand")])
    await session.start(Clerk(faults, "a", tools=[shared, tool("errand", ask)]))
    if not in_hook:
        session.generate_reply()
    await reached(faults, "own.setup")
    if fate == "is replaced":
        await settle(5)
        session.update_agent(Clerk(faults, "b", tools=[shared]))
    await settle(0.5)
    session.shutdown(drain=drain)
    await settle(200)
    set_ups, closes = uses(faults)
    assert 1 <= closes <= set_ups  # stock sets it up for each agent, and may not close the parent


async def test_nothing_accumulates_on_a_toolset_that_overlapping_sessions_share(faults):
    shared = fakes.Toolset(faults)
    faults.delay("toolset.setup", 1.5)

    async def call():
        async with fakes.offline_session(faults) as session:
            await session.start(Clerk(faults, "a", tools=[shared]))

    running = []
    for _ in range(8):
        running.append(asyncio.create_task(call()))
        await settle()
    await asyncio.gather(*running)
    assert uses(faults) == (8, 8)
    assert not {"setup", "aclose"} & set(vars(shared))


@pytest.mark.regression
async def test_a_forced_close_inside_the_task_closes_it_once(faults):
    shared = fakes.Toolset(faults)
    session, _ = await in_task(faults, [shared], [shared])
    faults.delay("task.on_exit", 40)
    await session.aclose()
    await settle(100)
    assert uses(faults) == (1, 1)


@pytest.mark.regression
async def test_the_sessions_toolset_outlives_a_task_that_lists_it(faults):
    shared = fakes.Toolset(faults)
    session, task = await in_task(faults, [shared], [], tools=[shared])
    task.complete(None)
    await settle()
    assert faults.visits("toolset.close") == 0
    await session.aclose()
    assert faults.visits("toolset.close") == 1


@pytest.mark.regression
async def test_a_replaced_parent_leaves_open_what_the_new_agent_uses(faults):
    shared = fakes.Toolset(faults)
    session, task = fakes.offline_session(faults), Errand(faults, "task", tools=[shared])
    faults.call("a.on_enter", lambda: task)
    await session.start(Clerk(faults, "a", tools=[shared, fakes.Toolset(faults, name="own")]))
    await reached(faults, "task.on_enter")
    session.update_agent(Clerk(faults, "b", tools=[shared]))
    await settle()
    task.complete(None)
    await reached(faults, "own.close")
    await settle()
    assert uses(faults) == (1, 0)
    await session.aclose()
    assert uses(faults) == (1, 1)
    assert faults.still_open == []


@pytest.mark.regression
async def test_a_background_tool_of_the_parents_reports_to_the_parent(faults):
    @function_tool
    async def search(context: RunContext):
        """Search."""
        await context.update("searching")
        await faults.at("search")
        return "found it"

    shared = AsyncToolset(id="slow", tools=[search])
    faults.hang("search")
    replies = ["Back.", ToolCall("search"), "Searching.", "Found."]
    session, task = await in_task(faults, [shared], [shared], replies)
    task.complete("done")
    await settle(5)
    await say(session, "find it")
    await reached(faults, "search")
    faults.recover()
    await settle(5)
    assert said(session.history)[-1] == "Found."
    await session.aclose()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("cancellable", [False, True])
async def test_a_tasks_background_tool_has_ended_when_the_task_returns(faults, cancellable, nested):
    @function_tool(flags=ToolFlag.CANCELLABLE if cancellable else ToolFlag.NONE)
    async def charge(context: RunContext):
        """Charge."""
        await context.update("charging")
        await faults.at("charge")
        done.append("paid")

    async def check_out():
        await task
        done.append("back")

    shared, done = AsyncToolset(id="pay", tools=[charge]), []
    shared = llm.Toolset(id="box", tools=[shared]) if nested else shared
    task = Errand(faults, "task", tools=[shared])
    faults.call("a.on_enter", check_out)
    faults.delay("charge", 20)
    session = fakes.offline_session(faults, [ToolCall("charge")])
    await session.start(Clerk(faults, "a", tools=[shared]))
    await reached(faults, "task.on_enter")
    await say(session, "pay")
    await reached(faults, "charge")
    task.complete(None)
    await settle(40)
    assert done == (["back"] if cancellable else ["paid", "back"])
    await session.aclose()


async def test_an_agent_that_failed_before_its_set_up_closes_nothing_of_the_next_ones(faults):
    class Cold(fakes.TTS):
        def prewarm(self):
            raise OSError

    shared, session = fakes.Toolset(faults), fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))
    session.update_agent(Clerk(faults, "b", tts=Cold(faults), tools=[shared]))
    session.update_agent(Clerk(faults, "c", tools=[shared]))
    await settle()
    assert faults.visits("toolset.close") == 0
    await session.aclose()


async def test_a_set_up_that_failed_for_the_parent_is_tried_again_for_the_task(faults):
    shared = fakes.Toolset(faults)
    faults.fail("toolset.setup", times=1)
    session, _ = await in_task(faults, [shared], [shared])
    assert faults.visits("toolset.setup") == 2
    await session.aclose()
    assert faults.still_open == []


async def test_a_plain_handoff_still_closes_and_reopens_a_toolset(faults):
    shared, session = fakes.Toolset(faults), fakes.offline_session(faults)
    await session.start(Clerk(faults, "a", tools=[shared]))
    session.update_agent(Clerk(faults, "b", tools=[shared]))
    await settle()
    assert uses(faults) == (2, 1)
    await session.aclose()
    assert uses(faults) == (2, 2)
    assert not {"setup", "aclose"} & set(vars(shared))


async def test_the_application_can_close_it_while_the_task_is_closing(faults):
    shared, own = fakes.Toolset(faults), fakes.Toolset(faults, name="own")
    session, task = await in_task(faults, [shared, own], [shared])
    faults.delay("own.close", 3)
    task.complete(None)
    await reached(faults, "own.close")
    await shared.aclose()
    assert "toolset" not in faults.still_open
    await session.aclose()


@pytest.mark.regression
@pytest.mark.parametrize("seed", range(10))
async def test_a_toolset_is_open_for_as_long_as_any_agent_holds_it(faults, seed):
    chance, names = random.Random(seed), ["t0", "t1", "t2", "t3"]
    toolsets = {name: fakes.Toolset(faults, name=name) for name in names}
    seen, finished = [], asyncio.Event()

    class Nesting:
        def __init__(self, held, depth):
            own = {"t0", *chance.sample(names, 2)}
            tools = [toolsets[name] for name in sorted(own)]
            boxed = [llm.Toolset(id="box", tools=tools)] if chance.random() < 0.5 else tools
            super().__init__(faults, "any", tools=boxed)
            self.held, self.depth = held | own, depth

        async def on_enter(self):
            for _ in range(2 if self.depth < 2 else 0):
                await Task(self.held, self.depth + 1)
                seen.append((set(faults.still_open) & set(names), self.held))
            self.complete(None) if self.depth else finished.set()

    class Task(Nesting, Errand):
        pass

    class Parent(Nesting, Clerk):
        pass

    session = fakes.offline_session(faults)
    await session.start(Parent(set(), 0))
    await finished.wait()
    await session.aclose()
    assert [open_now for open_now, _ in seen] == [held for _, held in seen]
    assert all(len(set(uses(faults, name))) == 1 for name in names)
