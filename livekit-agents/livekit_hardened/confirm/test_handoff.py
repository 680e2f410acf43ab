"""A handoff that fails leaves no call open with an agent that neither hears nor speaks."""

import asyncio

import pytest
from livekit.agents import Agent, function_tool
from livekit.plugins import faults as fakes


def lookup():
    async def lookup():
        """Look something up."""

    return function_tool(lookup)


async def fail_a_handoff(session):
    errors = []
    session.on("error", errors.append)
    await session.start(Agent(instructions=""))
    session.update_agent(broken := Agent(instructions="", tools=[lookup(), lookup()]))
    await asyncio.sleep(5)
    assert [(e.source, e.error.type, e.error.recoverable) for e in errors] == [
        (broken, "handoff_error", False)
    ]
    assert "duplicate function name" in str(errors[0].error.error)


@pytest.mark.regression
async def test_a_handoff_that_fails_is_reported_and_closes_the_session(faults):
    session, reasons = fakes.offline_session(faults), []
    session.on("close", lambda event: reasons.append(event.reason.value))
    await fail_a_handoff(session)
    assert (reasons, faults.still_open) == (["error"], [])


@pytest.mark.regression
async def test_an_error_handler_can_hand_off_to_another_agent(faults):
    session = fakes.offline_session(faults, ["Voicemail."])
    session.on("error", lambda _: session.update_agent(Agent(instructions="")))
    await fail_a_handoff(session)
    session.input.audio.say("hello?")
    await asyncio.sleep(5)

    said = [message.text_content for message in session.history.messages()]
    assert said == ["hello?", "Voicemail."]
    await session.aclose()
    assert faults.still_open == []
