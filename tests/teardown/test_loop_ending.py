"""A close keeps no event loop alive: Ctrl-C and `loop.stop()` act as on stock."""

import asyncio
import signal
import subprocess
import sys

import pytest
from livekit.plugins.faults import ToolCall, offline_session, run

from support import reached
from teardown.sites import Caller

SCRIPT = """
import asyncio, sys
from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session
from livekit_hardened import TeardownBudget, set_teardown_budget

charging = asyncio.Event()

class Teller(Agent):
    @function_tool
    async def charge(self):
        "Charge the card."
        try:
            charging.set()
            await asyncio.sleep(0.5)
            print("past drain", flush=True)
            await asyncio.sleep(1000)
        finally:
            print(await asyncio.sleep(0.01, "tool cleaned up"))

async def main():
    session = offline_session(Faults(), [ToolCall("charge")])
    set_teardown_budget(session, TeardownBudget(0.1, 0.1, finish=1000))
    session.on("close", lambda: print("close"))
    await session.start(Teller(instructions=""))
    session.generate_reply(user_input="Pay.")
    await charging.wait()
    try:
        await session.aclose()
        await asyncio.sleep(1000)
    finally:
        print(await asyncio.sleep(0.01, "main cleaned up"))

__import__(sys.argv[1]).run(main())
"""


@pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
def test_ctrl_c_during_a_slow_tool_runs_the_clean_ups(runner):
    pytest.importorskip(runner)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, runner],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )
    try:
        assert process.stdout.readline() == "past drain\n"
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert sorted(out.splitlines()) == ["main cleaned up", "tool cleaned up"]
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    assert "RuntimeError" not in errors


def test_the_loop_stops_when_it_is_told_to(faults):
    async def close_during_a_tool():
        faults.hang("agent.tool")
        session = offline_session(faults, [ToolCall("look_up")])
        await session.start(Caller(faults))
        session.generate_reply(user_input="hello")
        await reached(faults, "agent.tool")
        session.shutdown()
        loop = asyncio.get_running_loop()
        loop.call_later(30, lambda: loop.stop())
        await asyncio.sleep(31)
        pytest.fail("the loop is still running")

    with pytest.raises(TimeoutError):  # how `run` says that its loop stopped first
        run(close_during_a_tool())


def test_the_end_of_asyncio_run_starts_no_further_work(faults):
    closes = []

    async def main():
        session = offline_session(faults, session_close_transcript_timeout=0)
        session.on("close", closes.append)
        await session.start(Caller(faults))
        session.shutdown()
        await reached(faults, "agent.on_exit")

    faults.hang("agent.on_exit")
    asyncio.run(main())
    assert (closes, faults.visits("agent_tools.close")) == ([], 0)
