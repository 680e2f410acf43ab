"""A speech ends though its output never says so."""

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import ends_within, reached


@pytest.mark.regression
async def test_say_returns_when_the_report_is_lost(faults):
    session = fakes.offline_session(faults)
    await session.start(Agent(instructions=""))
    faults.go_silent("audio_output.playout", times=1)
    speech = session.say("Hello there.")
    await reached(faults, "audio_output.playout")

    await ends_within(4, speech.wait_for_playout())
    await ends_within(1, session.say("And again.").wait_for_playout())
    await session.aclose()
