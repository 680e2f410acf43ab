"""A turn that fails does not take the later ones with it."""

import asyncio

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes


@pytest.mark.regression
async def test_turns_are_answered_after_one_overlapped_a_slow_hook(faults):
    class Slow(Agent):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            await faults.at("hook")

    session = fakes.offline_session(faults, ["One.", "Two."])
    await session.start(Slow(instructions="", allow_interruptions=False))
    faults.delay("hook", 3, times=1)
    session.input.audio.say("first")
    await faults.reached("hook")
    session.input.audio.say("overlapping")
    await asyncio.sleep(10)
    session.input.audio.say("later")
    await asyncio.sleep(10)

    assert [m.text_content for m in session.history.messages()][-2:] == ["later", "Two."]
    await session.aclose()
