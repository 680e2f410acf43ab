"""A TypeError in an event handler does not leave the call deaf."""

import asyncio

import pytest
from livekit.agents import Agent
from livekit.plugins.faults import Faults, offline_session, run


@pytest.mark.regression
def test_a_turn_is_answered_although_a_handler_raises_a_type_error():
    async def call():
        faults = Faults()
        faults.fail("handler", TypeError("a bug in the handler"))
        session = offline_session(faults, ["Hello."])
        session.on("user_input_transcribed", lambda: faults.passes("handler"))
        await session.start(Agent(instructions=""))
        session.input.audio.say("Are you there?")
        await faults.reached("handler")
        await asyncio.sleep(5)
        said = [item.text_content for item in session.history.items if item.type == "message"]
        await session.aclose()
        return said

    assert run(call()) == ["Are you there?", "Hello."]
