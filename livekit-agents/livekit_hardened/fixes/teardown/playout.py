"""How much audio an output has really played.

The agent's state says "speaking" while a stalled provider or a dead output plays nothing, so this
counts the frames that the output has accepted.
"""

from __future__ import annotations

import asyncio
from typing import Any

from livekit import rtc
from livekit.agents.voice import io

from ...patching import Patch, Slot, attached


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


_playout = Slot[Playout]("playout")
playout_of = attached("playout", lambda _: Playout())


def _accept(self: io.AudioOutput, frame: rtc.AudioFrame, *_: Any, **__: Any) -> None:
    playout_of(self).accept(frame.duration)


def _stop(self: io.AudioOutput, *_: Any, **__: Any) -> None:
    if playout := _playout.get(self):
        playout.stop()


def plan(patch: Patch) -> None:
    patch.before(io.AudioOutput, "capture_frame", _accept)
    patch.before(io.AudioOutput, "on_playback_finished", _stop)
