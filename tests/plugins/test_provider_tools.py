"""A tool that runs at the provider makes a request slow, and unsafe to repeat."""

import pytest
from livekit.plugins import openai

from plugins.default_call import DefaultCall

pytestmark = pytest.mark.real_time


async def test_a_web_search_may_outlast_the_timeout_after_a_preamble():
    async with DefaultCall("openai_responses") as call:
        await call.session.current_agent.update_tools([openai.tools.WebSearch()])
        call.llm.primary.search_seconds = 7
        await call.ask()
        assert call.replies == ["Let me look that up. The primary found it."]
        assert (call.llm.primary.asked, call.llm.backup.requests) == (1, 0)
        assert (call.llm.changes, call.errors) == ([], [])
