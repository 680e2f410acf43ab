"""How much audio an output has really played, and until when it can be heard.

The agent's state says "speaking" while a stalled provider or a dead output plays nothing, and
"thinking" while an earlier reply still plays. So this counts the frames that the output accepts.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from livekit import rtc
from livekit.agents.voice import io

from ..patching import Original, Patch, Slot, attached
from ..runtime.logs import log_own_error


class Playout:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._accepted = self._ends_at = 0.0
        self.started_at = -math.inf
        """When the latest segment began to play."""
        self.paused_at: float | None = None
        self._playing = False
        self._before_segment = self._paused_for = 0.0
        self._quiet_since = -math.inf

    @property
    def is_waiting(self) -> bool:
        """It is paused, or has not begun what it was given, as while a phone rings."""
        return self.paused_at is not None or not self._playing

    @property
    def segment(self) -> float:
        """Seconds of audio that it has been given since it last finished."""
        return self._accepted - self._before_segment

    def position(self) -> float:
        """How much of that has been heard."""
        until = self._loop.time() if self.paused_at is None else self.paused_at
        elapsed = until - self.started_at - self._paused_for
        return max(0.0, min(self.segment, elapsed)) if self._playing else 0.0

    def played(self) -> float:
        return self._accepted - max(0.0, self._ends_at - self._loop.time())

    def audible_until(self) -> float:
        """In the future while audio is queued."""
        if not self._playing:
            return self._quiet_since
        if not (segment := self.segment):
            return self._loop.time()  # this output does not tell its base class of its frames
        ends_at = max(self._ends_at, self.started_at + segment + self._paused_for)
        return ends_at if self.paused_at is None else min(ends_at, self.paused_at)

    def accept(self, seconds: float) -> None:
        self._accepted += seconds
        now = self._loop.time()
        self._ends_at = (self._ends_at if self._ends_at > now else now) + seconds

    def start(self) -> None:
        self._playing, self.started_at, self._paused_for = True, self._loop.time(), 0.0

    def pause(self) -> None:
        if self.paused_at is None:
            self.paused_at = self._loop.time()

    def resume(self) -> None:
        if self.paused_at is not None and self.audible_until() >= self.paused_at:
            self._paused_for += self._loop.time() - self.paused_at
        self.paused_at = None

    def stop(self, *, interrupted: bool) -> None:
        if self._playing:
            now = self._loop.time()
            self._quiet_since = min(now, self.audible_until()) if interrupted else now
        self._playing = False
        self._accepted, self._ends_at = self.played(), 0.0
        self._before_segment = self._accepted


_playout = Slot[Playout]("playout")
playout_of = attached("playout", lambda _: Playout())


def _counting(original: Original) -> Original:
    async def capture_frame(
        self: io.AudioOutput, frame: rtc.AudioFrame, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            # Tests of an output put mocks in a frame's place.
            if isinstance(seconds := getattr(frame, "duration", None), float):
                (getattr(self, _playout.field, None) or playout_of(self)).accept(seconds)
        except Exception:
            log_own_error("counting audio")
        if args or kwargs:
            return await original(self, frame, *args, **kwargs)
        return await original(self, frame)

    return capture_frame


def _passing_on(change: Callable[[Playout], None]) -> Callable[..., None]:
    def note(self: io.AudioOutput, *_: Any, **__: Any) -> None:
        if playout := _playout.get(self):
            change(playout)

    return note


def _stop(self: io.AudioOutput, *_: Any, interrupted: bool, **__: Any) -> None:
    if playout := _playout.get(self):
        playout.stop(interrupted=interrupted)


def plan(patch: Patch) -> None:
    """For `Patch.include`."""
    patch.decorate(io.AudioOutput, "capture_frame", _counting)
    patch.before(io.AudioOutput, "on_playback_started", _passing_on(Playout.start))
    patch.before(io.AudioOutput, "pause", _passing_on(Playout.pause))
    patch.before(io.AudioOutput, "resume", _passing_on(Playout.resume))
    patch.before(io.AudioOutput, "on_playback_finished", _stop)
