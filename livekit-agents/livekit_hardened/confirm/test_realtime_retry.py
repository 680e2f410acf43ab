"""A realtime reply that fails before any output is asked for once more."""

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import reached, settle


@pytest.mark.regression
async def test_a_refused_reply_is_asked_for_again(faults):
    session = fakes.offline_session(faults, llm=fakes.RealtimeModel(faults, ["Hello."]), stt=None)
    await session.start(Agent(instructions=""))
    faults.fail("realtime.reply", llm.RealtimeError("refused"), times=1)
    session.generate_reply()
    await reached(faults, "realtime.reply")
    await settle(2)

    assert [m.text_content for m in session.history.messages()] == ["Hello."]
    await session.aclose()
