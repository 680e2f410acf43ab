"""Plays a phrase past the session's queue of speeches, which a stuck reply may be holding.

It goes to the last output of the chain, and nothing above learns of it: a reply that is waiting
there would take the phrase's playback for its own, and its unheard words would enter the history.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from livekit import rtc
from livekit.agents.voice import io

from ...patching import Patch, Slot
from ...patching.objects import can_intercept, intercept
from ...session.playout import Playout, playout_of
from .bounded import within

SLACK = 3.0
"""For the output to take a phrase, and to report its end. It may be paused, or down."""
REPLY_WAITS = 3.0
"""For a phrase to end. A longer one, such as music, is then cut."""
_CLEARING_TAKES = 2.0
"""At most. The report of a phrase that was cut would end the next reply if it came any later."""

_CAPTURING = "_AudioOutput__capturing"
"""While it is set, frames begin no new segment that a reply could wait for."""
_playout = Slot[Playout]("playout")


def last_of(output: io.AudioOutput) -> io.AudioOutput:
    return last_of(output.next_in_chain) if output.next_in_chain else output


async def play(output: io.AudioOutput, frames: Sequence[rtc.AudioFrame]) -> bool:
    """A reply that becomes ready meanwhile follows the phrase. False if it was not played."""
    sink = last_of(output)
    frames = _at_rate(frames, sink.sample_rate)
    seconds = sum(frame.duration for frame in frames)
    is_over = asyncio.Event()
    with _holding_back({output, sink}, is_over), contextlib.suppress(TimeoutError):
        if getattr(sink, _CAPTURING):  # a reply has broken off, and the phrase joins its segment
            await within(seconds + SLACK, _capture(sink, frames, is_over))
            await asyncio.sleep(seconds)
            return True
        if not sink._pending_playback_count:
            await _play_segment(sink, frames, seconds + SLACK, is_over)
            return True
    return False


async def _play_segment(
    sink: io.AudioOutput, frames: Sequence[rtc.AudioFrame], limit: float, is_over: asyncio.Event
) -> None:
    def note_finish(*_: object) -> None:
        finished.set()
        is_over.set()

    finished = asyncio.Event()
    with contextlib.ExitStack() as undo:
        undo.callback(intercept(sink, "on_playback_finished", note_finish))
        for method in ("flush", "on_playback_started", "on_playback_progressed"):
            if can_intercept(sink, method):
                undo.callback(intercept(sink, method, lambda *_: None))
        setattr(sink, _CAPTURING, True)
        try:
            try:
                await within(limit, _capture(sink, frames, is_over))
            finally:
                type(sink).flush(sink)
            await within(limit, is_over.wait())
        finally:
            if not finished.is_set():
                sink.clear_buffer()
                with contextlib.suppress(TimeoutError):
                    await within(_CLEARING_TAKES, finished.wait())


async def _capture(
    sink: io.AudioOutput, frames: Sequence[rtc.AudioFrame], is_over: asyncio.Event
) -> None:
    counted = playout_of(sink)
    _playout.set(sink, Playout())  # a phrase is no answer, so the silence goes on being timed
    try:
        for frame in frames:
            if is_over.is_set():
                return
            await type(sink).capture_frame(sink, frame)
    finally:
        _playout.set(sink, counted)


@contextlib.contextmanager
def _holding_back(outputs: set[io.AudioOutput], is_over: asyncio.Event) -> Iterator[None]:
    """Everyone else's frames wait until the block has ended."""
    is_free = asyncio.Event()

    async def wait_its_turn(capture_frame: Callable[[], Any], _: object) -> None:
        timer = asyncio.get_running_loop().call_later(REPLY_WAITS, is_over.set)
        try:
            await is_free.wait()
        finally:
            timer.cancel()
        await capture_frame()

    with contextlib.ExitStack() as undo:
        undo.callback(is_free.set)
        for output in outputs:
            undo.callback(intercept(output, "capture_frame", wait_its_turn))
        yield


def _at_rate(frames: Sequence[rtc.AudioFrame], rate: int | None) -> Sequence[rtc.AudioFrame]:
    first = frames[0]
    if rate is None or rate == first.sample_rate:
        return frames
    resampler = rtc.AudioResampler(first.sample_rate, rate, num_channels=first.num_channels)
    return [out for frame in frames for out in resampler.push(frame)] + resampler.flush()


def plan(patch: Patch) -> None:
    patch.uses(io.AudioOutput, "capture_frame", _CAPTURING)
