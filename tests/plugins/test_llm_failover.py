"""The primary OpenAI server fails during a call."""

import pytest

from plugins.call import SHORT_TIMEOUT, Call, comes_true, exchange, given, struck

pytestmark = pytest.mark.real_time


async def test_500s_and_then_recovery(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.llm.primary
        primary.fault = "500"
        await call.start()
        await call.ask()
        await struck(primary)
        assert call.llm.changes == ["primary down"]

        # Only a request starts a probe, so the backup begins this turn and either may end it.
        primary.fault = None
        await call.ask()
        assert await comes_true(lambda: call.llm.changes == ["primary down", "primary up"])
        backup_requests = call.llm.backup.requests
        await call.ask()
        await call.hang_up()

        assert call.llm.backup.requests == backup_requests
        assert call.transcript() in [
            exchange(llm="backup") + exchange(llm=either) + exchange()
            for either in ("primary", "backup")
        ]
        assert call.mcp_calls() == ["balance"] * 3, "a probe's tool call was run"


# The HTTP client's own read timeout catches these.
@pytest.mark.parametrize("fault", ["no_answer", "silent"])
async def test_a_silent_server_is_replaced(tmp_path, fault):
    async with Call(tmp_path, llm_timeout=SHORT_TIMEOUT) as call:
        call.llm.primary.fault = fault
        await call.start()
        try:
            await call.ask()
        finally:
            await struck(call.llm.primary)
        await call.hang_up()
        assert call.transcript() == exchange(llm="backup")
        assert call.llm.changes == ["primary down"]


async def test_a_drop_in_a_tool_call_runs_the_tool_once(tmp_path):
    async with Call(tmp_path) as call:
        call.llm.primary.fault = "drop_in_tool_call"
        await call.start()
        await call.ask()
        await struck(call.llm.primary)
        await call.hang_up()
        assert call.transcript() in (exchange(llm="backup"), exchange())
        assert call.llm.changes[0] == "primary down"
        assert call.mcp_calls() == ["balance"]


async def test_a_drop_in_a_sentence_is_reported_and_the_backup_takes_the_next_turn(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.llm.primary
        primary.fault = "drop_in_text"
        await call.start()
        call.microphone.say("balance please")
        await struck(primary)
        primary.fault = "500"  # so that no probe brings it back
        assert await comes_true(lambda: call.errors)
        await given(lambda: call.session.agent_state == "listening", "the broken turn ends")
        first = call.transcript()
        await call.ask()
        await call.hang_up()

        # Upstream does not start again once text has gone out, as the caller would hear it twice.
        assert first == [*exchange()[:2], "assistant: The primary says"]
        assert call.transcript() == first + exchange(llm="backup")
        assert call.llm.changes == ["primary down"]
