"""How much audio an output has really played.

The agent's state says "speaking" while a stalled provider or a dead output plays nothing, so this
counts the frames that the output has accepted.
"""

from __future__ import annotations

import asyncio
from typing import Any

from livekit.agents.voice import io

from ...patching import Original, Patch, attached


class Playout:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._accepted = self._ends_at = 0.0

    def played(self) -> float:
        return self._accepted - max(0.0, self._ends_at - self._loop.time())

    def accept(self, seconds: float) -> None:
        self._accepted += seconds
        self._ends_at = max(self._ends_at, self._loop.time()) + seconds

    def stop(self) -> None:
        self._accepted, self._ends_at = self.played(), 0.0


playout_of = attached("_hardened_playout", lambda _: Playout())


def plan(patch: Patch) -> None:
    @patch.wrap(io.AudioOutput, "capture_frame")
    def capture_frame(original: Original, self: Any, frame: Any) -> Any:
        playout_of(self).accept(frame.duration)
        return original(self, frame)

    @patch.wrap(io.AudioOutput, "on_playback_finished")
    def on_playback_finished(original: Original, self: Any, **kwargs: Any) -> None:
        if playout := vars(self).get("_hardened_playout"):
            playout.stop()
        original(self, **kwargs)
