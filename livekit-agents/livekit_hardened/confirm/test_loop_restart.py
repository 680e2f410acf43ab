"""One error in a long-lived task does not leave the call deaf."""

import asyncio

import pytest
from livekit.agents import Agent
from livekit.plugins.faults import Faults, offline_session, run

pytestmark = pytest.mark.regression


async def second_turn(point):
    """The call begins with an error. Returns what the session makes of the next words."""
    faults, states = Faults(), []
    session = offline_session(faults, ["Hello."])
    faults.fail(point, ConnectionResetError(), times=1)
    await session.start(Agent(instructions=""))
    session.input.audio.say("")
    await faults.reached(point)
    await asyncio.sleep(5)
    session.on("user_state_changed", lambda event: states.append(event.new_state))
    session.input.audio.say("Are you there?")
    await asyncio.sleep(5)
    said = [item.text_content for item in session.history.items if item.type == "message"]
    await session.aclose()
    return states, said


@pytest.mark.parametrize("point", ["stt.open", "vad.frame", "audio_input.frame"])
def test_the_caller_is_heard_after_one_error(point):
    states, said = run(second_turn(point))
    assert states == ["speaking", "listening"]
    assert said == ["Are you there?", "Hello."]
