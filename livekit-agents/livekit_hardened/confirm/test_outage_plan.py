"""A caller whose agent has lost its voice is told so, and is not left on the line."""

import asyncio

import pytest
from livekit.agents import Agent
from livekit.plugins.faults import Faults, offline_session, run

from livekit_hardened import OutagePlan, set_outage_plan


@pytest.mark.regression
def test_an_apology_is_heard_with_a_dead_tts_and_the_call_ends():
    faults, closes = Faults(), []

    async def call():
        session = offline_session(faults)
        speaker = session.output.audio
        set_outage_plan(session, OutagePlan(apology="Sorry, please call again."))
        session.on("close", lambda event: closes.append(speaker.played))
        await session.start(Agent(instructions=""))
        await asyncio.sleep(1)
        faults.hang("tts.stream")
        session.input.audio.say("Hello?")
        await faults.reached("tts.stream")
        await asyncio.sleep(35)
        seconds_heard_at_the_close = list(closes)
        faults.recover()
        await session.aclose()
        return seconds_heard_at_the_close

    assert run(call()) == [pytest.approx(0.4, abs=0.05)]
