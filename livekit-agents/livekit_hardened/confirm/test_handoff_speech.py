"""What the caller says during a handoff is kept."""

import asyncio

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes


@pytest.mark.regression
async def test_words_said_during_a_handoff_are_in_the_history(faults):
    class Leaving(Agent):
        async def on_exit(self):
            await faults.at("on_exit")

    session = fakes.offline_session(faults)
    await session.start(Leaving(instructions=""))
    faults.delay("on_exit", 3)
    session.update_agent(Agent(instructions=""))
    await faults.reached("on_exit")
    session.input.audio.say("It is about my bill.")
    await asyncio.sleep(10)

    assert [m.text_content for m in session.history.messages()] == ["It is about my bill."]
    await session.aclose()
