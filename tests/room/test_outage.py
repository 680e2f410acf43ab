"""A provider hangs in mid-call. What counts is the audio that reaches the caller."""

import asyncio
import time

import pytest

from room.stage import GREETING

REPLY = "Certainly, that is booked."


async def ask_a_stuck_provider(stage, provider, **plan):
    """Returns the call, and the moment at which the caller stopped speaking."""
    call = await stage.greeted_call(REPLY, stuck=provider, ends_with_session=True, **plan)
    await call.cue("break_provider")
    await call.reach("provider broken")
    await call.speak()
    asked = time.monotonic()
    await call.reach("provider stuck")
    return call, asked


@pytest.mark.parametrize("provider", ["llm", "tts"])
async def test_without_a_plan_the_caller_hears_nothing(stage, provider):
    call, asked = await ask_a_stuck_provider(stage, provider)
    await asyncio.sleep(12)  # the caller's patience
    [greeting] = call.room.ear.sounds
    assert greeting.ended < asked
    assert greeting.seconds > len(GREETING.split()) * 0.25 / 2
    await call.hang_up()
    await call.assert_ends_and_delivers()
