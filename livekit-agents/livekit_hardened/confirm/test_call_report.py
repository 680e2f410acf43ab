"""A call's report says why its caller went unanswered."""

import asyncio

import pytest
from livekit.agents import Agent, APIStatusError, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session, run

from livekit_hardened import call_report


@pytest.mark.regression
def test_a_failed_tool_and_a_refused_request_are_listed():
    faults = Faults()

    @function_tool
    async def find_booking():
        """Find the caller's booking."""
        faults.fail("llm.request", APIStatusError("no credit", status_code=402, retryable=False))
        raise KeyError

    async def call():
        session = offline_session(faults, [ToolCall("find_booking")])
        await session.start(Agent(instructions="", tools=[find_booking]))
        session.input.audio.say("Where is my booking?")
        await asyncio.sleep(5)
        await session.aclose()
        return call_report(session)

    report = run(call())
    assert report.failed_tools == ("find_booking",)
    assert [(error.type, error.status_code) for error in report.errors] == [("llm_error", 402)]
