"""A caller who is left in silence is noticed, and the cause is named."""

import asyncio

import pytest
from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session, run

from livekit_hardened import on_stall


@pytest.mark.regression
def test_a_stuck_tool_is_named_in_the_log_and_to_the_application(caplog, monkeypatch):
    monkeypatch.delenv("LIVEKIT_HARDENED_STALL_TIMEOUT", raising=False)
    faults, stalls = Faults(), []

    @function_tool
    async def find_booking():
        """Find the caller's booking."""
        await faults.at("database")

    async def call():
        faults.hang("database")
        session = offline_session(faults, [ToolCall("find_booking")])
        on_stall(session, stalls.append)
        await session.start(Agent(instructions="", tools=[find_booking]))
        session.input.audio.say("Where is my booking?")
        await faults.reached("database")
        await asyncio.sleep(60)
        faults.recover()
        await session.aclose()

    run(call())
    assert [(stall.cause, stall.name) for stall in stalls] == [("tool", "tool 'find_booking'")]
    assert stalls[0].duration == pytest.approx(10)
    assert stalls[0].location.file == __file__
    logged = [r.getMessage() for r in caplog.records if r.name == "livekit.agents.hardened"]
    assert logged == [str(stalls[0])]
