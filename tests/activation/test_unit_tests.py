"""An application's unit tests put mocks in upstream's place, and may have no event loop."""

import asyncio
from unittest import mock

import pytest
from livekit.agents import Agent, RunContext, function_tool, llm
from livekit.agents.voice.tool_executor import _ToolExecutor
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.realtime_models import three_models
from support import before


async def test_a_tool_runs_for_a_mocked_speech():
    @function_tool
    async def look_up():
        """Look it up."""
        return "found"

    call = llm.FunctionCall(call_id="call", name="look_up", arguments="{}")
    context = RunContext(
        session=mock.MagicMock(), speech_handle=mock.MagicMock(), function_call=call
    )
    result = await _ToolExecutor().execute(tool=look_up, run_ctx=context, raw_arguments={})
    assert result == "found"


@pytest.mark.skipif(before("1.6.5"), reason="the adapter came in 1.6.5")
def test_a_realtime_adapter_opens_a_session_with_no_loop(caplog):
    adapter, first, *_ = three_models(fakes.Faults())
    adapter.session()
    assert (len(first.sessions), caplog.records) == (1, [])


async def test_a_realtime_sessions_event_is_emitted_with_no_loop(faults, caplog):
    model = fakes.RealtimeModel(faults)
    async with fakes.offline_session(faults, llm=model) as session:
        await session.start(Agent(instructions=""))
        event = llm.InputTranscriptionCompleted(item_id="item", transcript="Hello", is_final=True)
        caplog.clear()
        await asyncio.to_thread(
            model.sessions[0].emit, "input_audio_transcription_completed", event
        )
        assert [message.text_content for message in session.history.messages()] == ["Hello"]
    assert [record for record in caplog.records if "hardened" in record.name] == []
