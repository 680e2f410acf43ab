"""A `tts.FallbackAdapter` whose providers go silent or fail."""

import pytest
from livekit.agents import APIError, tts
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import availability, ends_within, now, settle, speak

TWO_WORDS = pytest.approx(0.2, abs=0.03)  # seconds of audio


def two_providers(faults):
    providers = [fakes.TTS(faults, name=name) for name in ("primary", "backup")]
    adapter = tts.FallbackAdapter(providers, max_retry_per_tts=0)
    return adapter, availability(adapter, "tts")


@pytest.mark.regression
@pytest.mark.parametrize("fault", ["go_silent", "swallow_cancellation"])
@pytest.mark.parametrize("path", ["stream", "synthesize"])
async def test_a_silent_voice_is_replaced_within_its_timeout(faults, fault, path):
    adapter, changes = two_providers(faults)
    getattr(faults, fault)(f"primary.{path}")
    assert await ends_within(10.4, speak(adapter, path, "one two")) == TWO_WORDS
    assert now() >= 4
    assert changes == []  # it may only be slow


@pytest.mark.regression
@pytest.mark.parametrize("path", ["stream", "synthesize"])
async def test_a_voice_that_answers_is_no_longer_reported_as_down(faults, path):
    adapter, changes = two_providers(faults)
    faults.fail(f"primary.{path}")
    faults.fail(f"backup.{path}")
    with pytest.raises(APIError):
        await speak(adapter, path, "one two")
    await settle()
    faults.recover(f"backup.{path}")
    assert await speak(adapter, path, "one two") == TWO_WORDS
    assert changes == [("primary", False), ("backup", False), ("backup", True)]
