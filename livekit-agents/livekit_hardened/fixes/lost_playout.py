"""Defect: if an audio output's report that it has finished is lost, that speech never ends, and
nor does any later one.

Guarantee: the speech ends soon after its audio must have, unless playback is paused or has not
begun, or a tool may be waiting for it. A report that then comes late ends no other speech.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from livekit.agents.voice import io
from livekit.agents.voice.agent_activity import _AgentActivityContextVar
from livekit.agents.voice.avatar import DataStreamAudioOutput, QueueAudioOutput
from livekit.agents.voice.room_io._output import _ParticipantAudioOutput
from livekit.agents.voice.tool_executor import _RunningTasks

from ..aio.waiting import now
from ..patching import Original, Patch, Slot
from ..patching.objects import intercept
from ..runtime.logs import guard, logger
from ..session import playout

GRACE = 3.0
SLOW_GRACE = 30.0
"""For an output whose report, which we took for lost, has come after all."""
SLOWEST = 1.1
"""Playback may take this many times the audio's length."""
UNSEEN_START = 10.0
"""More, for an avatar that does not say when it begins. Upstream takes that to be at once."""
_AVATARS = (DataStreamAudioOutput, QueueAudioOutput)
_SAME_LENGTH = 0.05


class _Watch:
    def __init__(self, output: io.AudioOutput) -> None:
        self._output, self._playout = output, playout.playout_of(output)
        self._length: float | None = None
        """Of the segment that has been flushed, until it is reported."""
        self._cleared_at: float | None = None
        self._heard = 0.0  # by then
        self._timer: asyncio.TimerHandle | None = None
        self._stop_intercepting: Callable[[], None] | None = None
        self._unreported = deque[float](maxlen=8)
        """The lengths of the segments that we have ended."""
        self._is_ending = False
        self._grace = GRACE
        self._tools: Collection[object] = ()
        self._progressed_at = -math.inf
        self._busy_until = -math.inf
        """With what we have ended, if it cannot be cleared and so plays on."""
        output.on("playback_progressed", self._note_progress)

    def _note_progress(self, _: object) -> None:
        self._progressed_at = now()

    def note_flush(self) -> None:
        activity = _AgentActivityContextVar.get(None)
        self._tools = _RunningTasks.setdefault(activity.session, {}) if activity else ()
        self._length = self._playout.segment or None
        if self._stop_intercepting is None:  # subclasses do not call the base class's
            self._stop_intercepting = intercept(self._output, "clear_buffer", self._clear)
        self.set_timer()

    def _clear(self, clear: Callable[[], object], _: object) -> object:
        if self._cleared_at is None:
            self._cleared_at, self._heard = now(), self._playout.position()
            self.set_timer()
        return clear()

    def _due(self) -> float:
        if self._length != self._playout.segment:  # more audio is being given to it
            return math.inf
        if self._cleared_at is not None:
            return self._cleared_at + GRACE
        if self._playout.is_waiting:
            return math.inf
        output = self._output
        is_guess = isinstance(output, _AVATARS) and not output._wait_playback_start
        slack = (SLOWEST - 1) * self._playout.segment + (UNSEEN_START if is_guess else 0)
        ends_at = max(self._playout.audible_until(), self._busy_until + self._playout.segment)
        return max(ends_at, self._progressed_at) + self._grace + slack

    def set_timer(self, earliest: float = 0) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._due()) < math.inf:
            self._timer = asyncio.get_running_loop().call_at(max(due, earliest), self._end)

    def _end(self) -> None:
        with guard("ending a speech"):
            if now() < self._due() - 1e-3:
                return self.set_timer()
            was_cut = self._cleared_at is not None
            if self._tools and not was_cut:  # it may charge, or hang up, once the caller has heard
                return self.set_timer(now() + GRACE)
            logger.warning("%s has not reported the end of a speech; ending it", self._output.label)
            heard = self._heard if was_cut else self._playout.segment
            self._unreported.append(self._playout.segment)
            self._busy_until = max(self._busy_until, now()) + self._playout.segment - heard
            self._is_ending = True
            try:
                self._output.on_playback_finished(playback_position=heard, interrupted=was_cut)
            finally:
                self._is_ending = False

    def accepts(self, position: float, *, interrupted: bool) -> bool:
        """Whether this report is of the present segment. If it is, that is no longer watched."""
        if self._unreported and not self._is_ending:
            nearest = min(self._unreported, key=lambda length: abs(length - position))
            if self._is_late(position, nearest, interrupted=interrupted):
                self._unreported.remove(nearest)
                self._grace = SLOW_GRACE
                return False
        if not (self._is_ending or interrupted or self._playout.is_waiting):
            lag = now() - self._playout.audible_until()
            self._grace = max(self._grace, min(GRACE + 2 * lag, SLOW_GRACE))
        self._length = self._cleared_at = None
        self.set_timer()
        if self._stop_intercepting:
            self._stop_intercepting()
            self._stop_intercepting = None
        return True

    def _is_late(self, position: float, old: float, *, interrupted: bool) -> bool:
        """To drop the present segment's own report by mistake costs only the grace."""
        if self._length is None:
            return True
        if interrupted:
            return self._cleared_at is None
        fits_old, fits_new = (
            abs(position - length) < _SAME_LENGTH for length in (old, self._length)
        )
        if fits_old != fits_new:
            return fits_old
        return self._playout.is_waiting or now() < self._playout.audible_until() - _SAME_LENGTH


_watch = Slot[_Watch]("playout_watch")


def _needs_watching(output: io.AudioOutput) -> bool:
    """The end of a chain, unless it is a room's, which reports to itself."""
    if output.next_in_chain is not None or isinstance(output, _ParticipantAudioOutput):
        return False
    if type(output).wait_for_playout is not io.AudioOutput.wait_for_playout:
        return False
    # A `pause` that does not call the base class's could not be told from a lost report.
    pause = type(output).pause
    return pause is io.AudioOutput.pause or "super" in pause.__code__.co_names


def _note_flush(self: io.AudioOutput, *_: Any, **__: Any) -> None:
    if self._pending_playback_count and _needs_watching(self):
        (_watch.get(self) or _watch.set(self, _Watch(self))).note_flush()


def _note_playing(self: io.AudioOutput, *_: Any, **__: Any) -> None:
    if watch := _watch.get(self):
        watch.set_timer()


def _on_finished(
    original: Original, self: io.AudioOutput, *, playback_position: float, **kwargs: Any
) -> None:
    if watch := _watch.get(self):
        with guard("judging a playout report"):
            if not watch.accepts(playback_position, interrupted=kwargs["interrupted"]):
                return
    original(self, playback_position=playback_position, **kwargs)


def plan(patch: Patch) -> None:
    patch.include(playout.plan)
    patch.after(io.AudioOutput, "flush", _note_flush)
    for method in ("on_playback_started", "resume"):
        patch.after(io.AudioOutput, method, _note_playing)
    patch.wrap(io.AudioOutput, "on_playback_finished", _on_finished)
