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
    await session.start(first := Leaving(instructions=""))
    await session.say("One moment.")
    billing = Agent(instructions="", chat_ctx=first.chat_ctx, tools=[fakes.Toolset(faults)])
    session.update_agent(billing)
    for point in ("on_exit", "toolset.setup"):
        faults.delay(point, 3)
    for point in ("on_exit", "toolset.setup"):
        await faults.reached(point)
        session.input.audio.say(f"during {point}")
    await asyncio.sleep(10)

    for context in (session.history, billing.chat_ctx):
        heard = [m.text_content for m in context.messages() if m.role == "user"]
        assert heard == ["during on_exit", "during toolset.setup"]
    await session.aclose()
