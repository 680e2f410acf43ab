"""A turn that the STT never ends is ended."""

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import ScriptedSTT, speak_unheard
from livekit_hardened.confirm.support import settle


@pytest.mark.regression
async def test_interim_words_with_no_final_ones_are_answered(faults):
    session = fakes.offline_session(faults, ["Done."], stt=ScriptedSTT(faults))
    await session.start(Agent(instructions=""))
    await speak_unheard(session)
    session.stt.send("interim_transcript", "a table for two")
    await settle(8)

    assert [m.text_content for m in session.history.messages()] == ["a table for two", "Done."]
    await session.aclose()
