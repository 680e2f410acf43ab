"""`max_duration` fires though the sound has no words in it."""

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import make_sound
from livekit_hardened.confirm.support import settle


@pytest.mark.regression
async def test_the_agent_cuts_in_on_hold_music(faults):
    limit = {"user_turn_limit": {"max_duration": 5}}
    session = fakes.offline_session(faults, ["Still there?"], turn_handling=limit)
    session.stt.capabilities.interim_results = True
    await session.start(Agent(instructions=""))
    make_sound(session)
    await settle(7)

    assert "Still there?" in [m.text_content for m in session.history.messages()]
    await session.aclose()
