"""The primary Cartesia server fails during a call."""

import pytest

from plugins.call import SHORT_TIMEOUT, Call, comes_true, exchange, given, struck
from plugins.servers import SENTENCE_SECONDS

pytestmark = pytest.mark.real_time

PRIMARY, BACKUP = {"primary": SENTENCE_SECONDS}, {"backup": SENTENCE_SECONDS}


async def test_500s_and_then_recovery(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.tts.primary
        await call.start()
        assert await call.ask() == PRIMARY

        primary.fault = "500"
        assert await call.ask() == BACKUP
        await given(lambda: primary.requests >= 2, "a probe is refused")
        await struck(primary)

        primary.fault = None
        assert await call.ask() == BACKUP  # only a request starts a probe
        assert await comes_true(lambda: call.tts.changes == ["primary down", "primary up"])
        assert await call.ask() == PRIMARY
        await call.hang_up()
        assert call.transcript() == exchange() * 4


@pytest.mark.parametrize("fault", ["no_answer", "silent"])
async def test_a_silent_server_is_replaced(tmp_path, fault):
    async with Call(tmp_path, tts_timeout=SHORT_TIMEOUT) as call:
        # Refuse the plugin's prewarm: left unanswered, it would rightly outlive the session.
        call.tts.primary.fault = "500"
        await call.start()
        await struck(call.tts.primary)
        call.tts.primary.fault = fault
        voices = await call.ask()
        await struck(call.tts.primary)
        assert voices == BACKUP
        await call.hang_up()
        assert call.transcript() == exchange()


@pytest.mark.regression
async def test_a_drop_in_mid_utterance_is_in_the_history_once(tmp_path):
    async with Call(tmp_path) as call:
        call.tts.primary.fault = "drop"
        await call.start()
        voices = await call.ask()
        await struck(call.tts.primary)
        assert (list(voices), call.errors) == (["primary", "backup"], [])
        assert await call.ask() == BACKUP
        await call.hang_up()
        assert call.transcript() == exchange() * 2
        assert call.tts.changes == ["primary down"]


@pytest.mark.regression
async def test_a_failed_socket_that_ignores_the_close_frame_does_not_delay_recovery(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.tts.primary
        await call.start()
        await given(lambda: primary.streams, "the pool connects")
        [failed_socket], primary.ignores_close = primary.streams, True
        primary.fault = "500"
        assert await call.ask() == BACKUP
        await given(lambda: primary.hits["ignores_close"], "the failed socket is closed")

        primary.fault, primary.ignores_close = None, False
        await call.ask()
        # Half of what aiohttp waits for the close frame.
        assert await comes_true(lambda: "primary up" in call.tts.changes, 5)
        assert await call.ask() == PRIMARY
        await call.hang_up()
        assert call.transcript() == exchange() * 3
        # Its close is left to run, and ends when aiohttp stops waiting.
        assert await comes_true(lambda: failed_socket not in primary.streams)
