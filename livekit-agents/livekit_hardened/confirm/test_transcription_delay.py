"""A turn's timings are true, or absent."""

import time

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import ScriptedSTT, speak_unheard
from livekit_hardened.confirm.support import settle


@pytest.mark.regression
async def test_words_are_not_timed_from_an_earlier_cough(faults, monkeypatch):
    session = fakes.offline_session(faults, stt=ScriptedSTT(faults))
    await session.start(Agent(instructions=""))
    await speak_unheard(session)
    monkeypatch.setattr(time, "time", lambda wall_clock=time.time: wall_clock() + 20)
    session.stt.send("final_transcript", "yes")
    await settle(5)

    assert "transcription_delay" not in session.history.messages()[0].metrics
    await session.aclose()
