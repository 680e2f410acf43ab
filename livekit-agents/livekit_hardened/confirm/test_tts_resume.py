"""One TTS, with no adapter, that falls silent in the middle of a reply."""

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import ends_within


@pytest.mark.regression
async def test_the_reply_goes_on_and_is_in_the_history_once(faults):
    faults.hang("tts.frame", times=1)
    async with fakes.offline_session(faults) as session:
        await session.start(Agent(instructions=""))
        try:
            await ends_within(3, session.say("We open at nine.").wait_for_playout())
        finally:
            faults.recover()
    [message] = session.history.messages()
    assert (message.text_content, message.interrupted) == ("We open at nine.", False)
    assert faults.visits("tts.stream") == 2
