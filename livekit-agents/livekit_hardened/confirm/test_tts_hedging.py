"""One TTS, with no adapter, that accepts a request and never answers it."""

import pytest
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.support import ends_within, speak


@pytest.mark.regression
@pytest.mark.parametrize("path", ["stream", "synthesize"])
async def test_a_stuck_request_is_asked_again(faults, path):
    faults.hang(f"tts.{path}", times=1)
    seconds = await ends_within(2.1, speak(fakes.TTS(faults), path, "one two"))
    assert seconds == pytest.approx(0.2, abs=0.03)
    assert faults.visits(f"tts.{path}") == 2
