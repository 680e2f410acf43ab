"""The primary Deepgram server fails during a call."""

import pytest

from plugins.call import SHORT_TIMEOUT, Call, comes_true, exchange, given, struck

pytestmark = pytest.mark.real_time


@pytest.mark.regression
async def test_500s_and_then_recovery(tmp_path):
    async with Call(tmp_path) as call:
        primary, backup = call.stt.servers
        primary.fault = "500"
        await call.start()
        await given(lambda: primary.hits["500"] >= 2, "the stream and its first probe are refused")
        await given(lambda: backup.streams, "the backup connects")

        primary.fault = None
        assert await comes_true(lambda: primary.streams), "never probed again"
        await call.ask()
        assert await comes_true(lambda: call.stt.changes == ["primary down", "primary up"])

        # A stream stays with the provider that works, so the primary returns when that one dies.
        backup.fault = "500"
        backup.disconnect()
        await given(lambda: "backup down" in call.stt.changes, "the backup's loss is noticed")
        await call.ask()
        await call.hang_up()
        assert call.transcript() == exchange(stt="backup") + exchange()


@pytest.mark.regression
async def test_words_spoken_during_an_unanswered_handshake_reach_the_backup(tmp_path):
    async with Call(tmp_path, stt_timeout=SHORT_TIMEOUT) as call:
        call.stt.primary.fault = "no_answer"
        await call.start()
        await struck(call.stt.primary)
        await call.ask()
        await call.hang_up()
        assert call.transcript() == exchange(stt="backup")


@pytest.mark.regression
async def test_a_drop_in_mid_utterance_loses_no_words(tmp_path):
    async with Call(tmp_path) as call:
        call.stt.primary.fault = "drop"
        await call.start()
        try:
            await call.ask()
        finally:
            await struck(call.stt.primary)
        await call.hang_up()
        assert call.transcript() == exchange(stt="backup")
        assert call.stt.changes == ["primary down"]
