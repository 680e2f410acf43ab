"""With healthy providers nothing fails over, however slow or quiet the call."""

import pytest

from livekit_hardened import close_report
from plugins.call import SHORT_TIMEOUT, Call, exchange, given
from plugins.servers import SENTENCE_SECONDS

pytestmark = pytest.mark.real_time


def assert_backups_unused(call):
    for pair in (call.stt, call.llm, call.tts):
        assert pair.changes == []
        assert pair.backup.requests == 0
    assert call.errors == []


async def test_two_calls_in_a_row_share_the_providers(tmp_path):
    async with Call(tmp_path) as call:
        for _ in range(2):
            await call.start()
            assert await call.ask() == {"primary": SENTENCE_SECONDS}
            await call.hang_up()
            assert call.transcript() == exchange()
            assert not close_report(call.session).degraded
            assert_backups_unused(call)
        assert call.mcp_calls() == ["balance", "balance"]
        assert call.tts.primary.requests == 1, "the first close took the pool's socket"


async def test_tool_arguments_may_stream_for_longer_than_the_timeout(tmp_path):
    async with Call(tmp_path, llm_timeout=SHORT_TIMEOUT, tts_timeout=SHORT_TIMEOUT) as call:
        call.llm.primary.argument_seconds = 2 * SHORT_TIMEOUT
        await call.start()
        assert await call.ask() == {"primary": SENTENCE_SECONDS}
        await call.hang_up()
        assert call.transcript() == exchange()
        assert_backups_unused(call)


async def test_a_caller_may_be_quiet_for_longer_than_the_timeout(tmp_path):
    async with Call(tmp_path, stt_timeout=SHORT_TIMEOUT, tts_timeout=SHORT_TIMEOUT) as call:
        await call.start()
        await given(lambda: call.stt.primary.streams, "the STT connects")
        await call.stay_quiet(2 * SHORT_TIMEOUT, every=0.1)
        await call.ask()
        await call.hang_up()
        assert call.transcript() == exchange()
        assert call.stt.primary.requests == 1
        assert_backups_unused(call)
