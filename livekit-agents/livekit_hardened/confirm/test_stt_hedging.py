"""A session's only STT, whose connection stays open and gives nothing more."""

import pytest
from livekit.agents import Agent
from livekit.plugins.faults import offline_session

from livekit_hardened.confirm.support import settle


@pytest.mark.regression
async def test_the_caller_is_heard_on_a_new_connection(faults):
    async with offline_session(faults, ["Good morning."]) as session:
        await session.start(Agent(instructions=""))
        await settle(1)
        faults.hang("stt.frame", times=1)
        session.input.audio.say("hello")
        await settle(3)
        said = [m.text_content for m in session.history.messages() if m.role == "user"]
        faults.recover()
        assert said == ["hello"]
