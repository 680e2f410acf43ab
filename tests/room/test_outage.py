"""A provider hangs in mid-call. What counts is the audio that reaches the caller."""

import asyncio
import time

import pytest

from room.stage import GREETING
from worker.cloud import until

REPLY = "Certainly, that is booked."
HOLD = "One moment, please."
APOLOGY = "I am sorry, but I cannot help you just now. Please call again."


def phrase_of(sound):
    """Every word is the same tone, so a phrase is known by its length."""
    words = sound.seconds / 0.25
    return min((HOLD, APOLOGY), key=lambda phrase: abs(len(phrase.split()) - words))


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


@pytest.mark.regression
@pytest.mark.parametrize("provider", ["llm", "tts"])
async def test_with_a_plan_the_caller_is_held_apologised_to_and_hung_up_on(stage, provider):
    plan = {"hold": HOLD, "apology": APOLOGY}
    call, asked = await ask_a_stuck_provider(stage, provider, outage_plan=plan)
    await until(lambda: call.room.seen["DeleteRoom"], 45)
    sounds = call.room.ear.since(asked)
    heard = [(round(s.began - asked, 1), round(s.seconds, 1), phrase_of(s)) for s in sounds]
    print(f"stuck {provider}; seconds after the question, length and phrase: {heard}")
    assert [phrase_of(sound) for sound in sounds] in (
        [HOLD, HOLD, APOLOGY],
        [HOLD, HOLD, HOLD, APOLOGY],
    ), heard
    assert sounds[-1].seconds > 0.9 * 0.25 * len(APOLOGY.split()), "the hang-up cut the apology"
    assert call.room.seen["DeleteRoom"] == 1
    await call.assert_ends_and_delivers()
    assert call.noted("close") == ["error"]
    assert [text for role, text in call.messages if text in (HOLD, APOLOGY)] == []
