"""Gemini 3 refuses another model's tool call, so a turn's tool chain cannot move to it."""

import functools
import os
from unittest import mock

import pytest
from google.genai.types import HttpOptions
from livekit.agents import llm
from livekit.plugins import google
from livekit.plugins.faults import Faults

from livekit_hardened.providers import repeatable
from plugins.call import PATIENCE, Pair, PluginCall, comes_true, given
from plugins.default_call import LLMS
from plugins.gemini_server import Gemini
from plugins.servers import OpenAI
from support import ends_within

pytestmark = pytest.mark.real_time
regression = pytest.mark.regression


def plugin_for(server):
    if isinstance(server, OpenAI):
        return LLMS["openai_chat"][1](server.url)
    # Its prewarm ignores a `base_url` in `http_options`, and would dial Google.
    with mock.patch.dict(os.environ, GOOGLE_GEMINI_BASE_URL=server.url):
        patient = HttpOptions(timeout=60_000)
        return google.LLM(model="gemini-3-flash", api_key="x", vertexai=False, http_options=patient)


class Bank(PluginCall):
    def __init__(self, primary, backup, *, hedge_delay=None, attempt_timeout=30):
        super().__init__(hedge_delay)
        self.llm = Pair(primary, backup)
        self.primary, self.backup = self.llm.servers
        self._adapter = functools.partial(llm.FallbackAdapter, attempt_timeout=attempt_timeout)

    async def set_up(self):
        await self.serve(*self.llm.servers)
        self.llm.adapt("llm", [*map(plugin_for, self.llm.servers)], self._adapter)
        self.build(Faults(), stt=None, llm=self.use(self.llm))
        await self.answer(tool=True)

    async def ask(self):
        """Returns the name of the server that read the balance out."""
        reply = self.session.generate_reply(user_input="balance please")
        await ends_within(PATIENCE, reply.wait_for_playout())
        said = [item.text_content for item in reply.chat_items if item.type == "message"]
        return next((text.split()[1] for text in said if text.endswith("42 euros.")), None)


async def test_a_healthy_gemini_serves_whole_turns():
    async with Bank(Gemini, OpenAI) as bank:
        assert [await bank.ask(), await bank.ask()] == ["primary"] * 2
        assert (bank.primary.refusals, bank.backup.requests, bank.tool_runs) == (0, 0, 2)


@regression
async def test_a_silent_gemini_with_function_tools_is_asked_again(monkeypatch):
    monkeypatch.setattr(repeatable, "_split", lambda _: ("googleapis.com", ""))  # as if hosted
    async with Bank(Gemini, OpenAI, attempt_timeout=5) as bank:
        bank.primary.fault, bank.primary.strikes_left = "silent", 1
        assert await bank.ask() == "primary"
        assert (bank.primary.hits["silent"], bank.primary.refusals, bank.tool_runs) == (1, 0, 1)


async def test_gemini_refuses_the_chain_of_a_primary_that_has_failed():
    async with Bank(OpenAI, Gemini) as bank:
        bank.on_tool = lambda: setattr(bank.primary, "fault", "500")
        assert await bank.ask() is None
        assert bank.backup.refusals > 0
        assert bank.tool_runs == 1


@regression
@pytest.mark.parametrize("attempt_timeout", [30, 1.5])
async def test_a_gemini_that_thinks_and_loses_is_not_sent_the_winners_tool_call(attempt_timeout):
    async with Bank(Gemini, OpenAI, hedge_delay=2, attempt_timeout=attempt_timeout) as bank:
        bank.primary.thinking_seconds = 8
        assert await bank.ask() == "backup"
        bank.primary.thinking_seconds = 0
        assert await bank.ask() == "primary"
        assert (bank.primary.refusals, bank.llm.changes) == (0, [])
        assert (bank.tool_runs, bank.errors) == (2, [])


async def test_gemini_stays_available_as_the_backup_of_a_model_that_is_slow_in_mid_chain():
    async with Bank(OpenAI, Gemini, hedge_delay=1) as bank:
        bank.on_tool = lambda: setattr(bank.primary, "thinking_seconds", 2)
        assert await bank.ask() == "primary"
        assert (bank.llm.changes, bank.tool_runs, bank.errors) == ([], 1, [])


@regression
async def test_the_backup_ends_a_chain_in_which_gemini_goes_silent():
    async with Bank(Gemini, OpenAI, hedge_delay=1, attempt_timeout=2) as bank:
        bank.on_tool = lambda: setattr(bank.primary, "fault", "silent")
        assert await bank.ask() == "backup"
        assert (bank.tool_runs, bank.errors) == (1, [])


@regression
async def test_gemini_comes_back_after_an_outage_in_a_call_whose_every_turn_has_a_tool():
    async with Bank(Gemini, OpenAI, hedge_delay=10) as bank:
        bank.primary.fault = "500"
        assert await bank.ask() == "backup"
        await given(lambda: not bank.primary.streams, "the probes end")
        bank.primary.fault = None
        await bank.ask()
        assert await comes_true(lambda: bank.llm.changes[-1] == "primary up")
        assert await bank.ask() == "primary"
        assert (bank.tool_runs, bank.errors) == (3, [])
