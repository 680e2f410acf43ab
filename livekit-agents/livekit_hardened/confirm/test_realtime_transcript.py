"""A close waits for the transcript that a realtime model owes."""

import asyncio

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes


@pytest.mark.regression
async def test_a_transcript_that_is_due_after_the_hang_up_is_kept(faults):
    session = fakes.offline_session(faults, llm=fakes.RealtimeModel(faults), stt=None)
    await session.start(Agent(instructions=""))
    [model] = session.llm.sessions
    model.emit("input_speech_stopped", llm.InputSpeechStoppedEvent(user_transcription_enabled=True))
    words = llm.InputTranscriptionCompleted("item", "cancel my order", is_final=True)
    event = "input_audio_transcription_completed"
    asyncio.get_running_loop().call_later(0.5, model.emit, event, words)
    await session.aclose()

    assert [m.text_content for m in session.history.messages()] == ["cancel my order"]
