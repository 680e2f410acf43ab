"""The race between OpenAI's plugins, at their default retries and timeouts."""

import asyncio
import time

import pytest

from plugins.call import given, struck
from plugins.default_call import LLMS, DefaultCall

pytestmark = pytest.mark.real_time
regression = pytest.mark.regression


@pytest.mark.parametrize("plugin", LLMS)
async def test_a_healthy_primary_causes_no_request_to_the_backup(plugin):
    async with DefaultCall(plugin, tool=True) as call:
        await call.ask()
        assert (call.replies, call.tool_runs) == (["The primary says 42 euros."], 1)
        assert call.llm.backup.requests == 0


@pytest.mark.parametrize("plugin", ["openai_chat", "inference_llm"])
async def test_a_silent_primary_is_replaced_with_no_setting(plugin):
    async with DefaultCall(plugin, tool=True) as call:
        call.llm.primary.fault = "silent"
        await call.ask(15)
        await struck(call.llm.primary)
        assert (call.replies, call.tool_runs) == (["The backup says 42 euros."], 1)
        assert call.errors == []


@pytest.mark.parametrize("plugin", ["openai_chat", "openai_responses"])
async def test_a_server_of_the_users_own_is_not_raced_by_the_variable(plugin, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "0.2")
    async with DefaultCall(plugin) as call:
        call.llm.primary.thinking_seconds = 1
        await call.ask()
        assert ([r.split()[1] for r in call.replies], call.llm.backup.asked) == (["primary"], 0)


@regression
@pytest.mark.parametrize("plugin", LLMS)
@pytest.mark.parametrize("fault", ["silent", "no_answer"])
async def test_with_a_delay_the_backup_answers_and_the_primary_keeps_its_place(plugin, fault):
    async with DefaultCall(plugin, hedge_delay=0.5, tool=True) as call:
        call.llm.primary.fault = fault
        await call.ask(8)
        await struck(call.llm.primary)
        assert (call.replies, call.tool_runs) == (["The backup says 42 euros."], 1)
        assert (call.llm.changes, call.errors) == ([], [])


async def test_two_models_that_think_past_the_timeout_give_the_first_ones_answer():
    async with DefaultCall("openai_responses", hedge_delay=5) as call:
        for server in call.llm.servers:
            server.thinking_seconds = 6
        await call.ask()
        assert [reply.split()[1] for reply in call.replies] == ["primary"]
        assert (call.llm.changes, call.errors) == ([], [])


@regression
@pytest.mark.parametrize("plugin", LLMS)
async def test_a_dead_heat_runs_the_tool_once(plugin):
    async with DefaultCall(plugin, hedge_delay=0, tool=True) as call:
        for server in call.llm.servers:
            server.thinking_seconds = 0.5
        for _ in range(2):
            await call.ask()
        assert call.llm.backup.asked > 0
        assert [reply.split()[2:] for reply in call.replies] == [["says", "42", "euros."]] * 2
        assert (call.tool_runs, call.errors) == (2, [])


async def test_a_blocked_loop_costs_the_answer_nothing():
    async with DefaultCall("openai_responses", hedge_delay=5) as call:
        call.llm.primary.thinking_seconds = 0.5
        turn = asyncio.create_task(call.ask())
        await given(lambda: call.llm.primary.asked, "the request arrives")
        time.sleep(5.5)
        await turn
        assert [reply.split()[1] for reply in call.replies] == ["primary"]
        assert (call.llm.backup.requests, call.llm.changes) == (0, [])


@regression
async def test_a_server_that_sends_only_keepalives_is_raced():
    async with DefaultCall("inference_llm", hedge_delay=0.5) as call:
        call.llm.primary.fault = "only_keepalives"
        await call.ask(8)
        await struck(call.llm.primary)
        assert [reply.split()[1] for reply in call.replies] == ["backup"]
