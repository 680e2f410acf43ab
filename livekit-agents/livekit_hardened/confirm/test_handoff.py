"""A handoff that fails leaves the caller with a working agent."""

import asyncio

import pytest
from livekit.agents import Agent, function_tool
from livekit.plugins import faults as fakes


def lookup():
    async def lookup():
        """Look something up."""

    return function_tool(lookup)


@pytest.mark.regression
async def test_a_handoff_that_fails_to_start_is_reported_and_the_next_one_works(faults):
    session, errors = fakes.offline_session(faults, ["Still here.", "Billing."]), []
    session.on("error", errors.append)
    await session.start(first := Agent(instructions=""))
    session.update_agent(broken := Agent(instructions="", tools=[lookup(), lookup()]))
    await asyncio.sleep(1)

    assert [(e.source, e.error.type, e.error.recoverable) for e in errors] == [
        (broken, "handoff_error", True)
    ]
    assert "duplicate function name" in str(errors[0].error.error)
    assert session.current_agent is first
    session.input.audio.say("hello?")
    await asyncio.sleep(5)
    session.update_agent(billing := Agent(instructions=""))
    await asyncio.sleep(1)
    session.input.audio.say("my bill")
    await asyncio.sleep(5)

    said = [message.text_content for message in session.history.messages()]
    assert said == ["hello?", "Still here.", "my bill", "Billing."]
    assert session.current_agent is billing
    await session.aclose()
    assert faults.still_open == []
