"""The race between Cartesia's and ElevenLabs' plugins, at their default retries and timeouts."""

import pytest

from plugins.call import struck
from plugins.default_call import TTSS, DefaultCall
from plugins.servers import SENTENCE_SECONDS
from support import events

pytestmark = pytest.mark.real_time
regression = pytest.mark.regression

WHOLE_REPLY = pytest.approx(3 * SENTENCE_SECONDS, abs=0.03)


@pytest.mark.parametrize("plugin", TTSS)
async def test_a_healthy_primary_causes_no_request_to_the_backup(plugin):
    async with DefaultCall(plugin) as call:
        await call.ask()
        assert (call.speaker.voices(), call.tts.backup.requests) == ({"primary": WHOLE_REPLY}, 0)


@regression
@pytest.mark.parametrize("plugin", TTSS)
async def test_a_silent_primary_is_replaced_before_its_retries_with_no_setting(plugin):
    async with DefaultCall(plugin) as call:
        call.tts.primary.fault = "silent"
        await call.ask(12)
        await struck(call.tts.primary)
        assert list(call.speaker.voices()) == ["backup"]
        assert call.errors == []


@regression
@pytest.mark.parametrize("plugin", TTSS)
@pytest.mark.parametrize("fault", ["silent", "no_answer"])
async def test_with_a_delay_the_backup_says_the_whole_reply_once(plugin, fault):
    async with DefaultCall(plugin, hedge_delay=0.5) as call:
        call.tts.primary.fault = fault
        call.tts.primary.disconnect()  # or a prewarmed socket would need no handshake
        await call.ask(9)
        await struck(call.tts.primary)
        assert (call.speaker.voices(), call.errors) == ({"backup": WHOLE_REPLY}, [])


@regression
@pytest.mark.parametrize("plugin", TTSS)
async def test_with_a_delay_the_backup_does_not_wait_for_the_primarys_retries(plugin):
    async with DefaultCall(plugin, hedge_delay=5) as call:
        errors = events(call.tts.plugins[0], "error")
        first_failures = []
        call.tts.adapter.on("tts_availability_changed", lambda: first_failures.extend(errors))
        call.tts.primary.fault = "500"
        await call.ask()
        await struck(call.tts.primary)
        assert call.speaker.voices() == {"backup": WHOLE_REPLY}
        assert {error.recoverable for error in first_failures} == {True}


@regression
@pytest.mark.parametrize("plugin", ["cartesia", "elevenlabs"])
async def test_a_drop_in_mid_reply_is_made_good_by_the_backup(plugin):
    async with DefaultCall(plugin) as call:
        call.tts.primary.fault = "drop"
        await call.ask()
        await struck(call.tts.primary)
        assert list(call.speaker.voices()) == ["primary", "backup"]
        assert (call.errors, call.session.history.items[-1].interrupted) == ([], False)
