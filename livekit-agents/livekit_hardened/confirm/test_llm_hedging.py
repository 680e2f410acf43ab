"""One LLM, with no adapter, that accepts a request and never answers it."""

import pytest
from livekit.agents import llm
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import ends_within


@pytest.mark.regression
async def test_a_stuck_request_is_asked_again(faults):
    faults.hang("llm.request", times=1)
    stream = fakes.LLM(faults, ["Good morning."]).chat(chat_ctx=llm.ChatContext.empty())
    assert (await ends_within(2.1, stream.collect())).text == "Good morning."
    assert faults.visits("llm.request") == 2
