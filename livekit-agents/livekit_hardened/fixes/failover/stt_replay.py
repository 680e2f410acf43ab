"""The caller's recent audio, kept for the next STT. A position is seconds since the first frame."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from livekit import rtc
from livekit.agents.stt import RecognizeStream

from .stt_limits import REPLAY_LIMIT

Flush = RecognizeStream._FlushSentinel
Span = tuple[float, float]

ROUNDING = 1e-4  # positions are sums of floats


def length_of(items: Iterable[Any]) -> float:
    return sum(item.duration for item in items if type(item) is not Flush)


class Tape:
    def __init__(self) -> None:
        self.start = self.end = 0.0
        self.input_ended = False
        self._items: deque[tuple[Any, float]] = deque()  # frames and flushes, and where each ends

    def push(self, item: Any) -> None:
        if type(item) is not Flush:
            self.end += item.duration
        self._items.append((item, self.end))
        while self.end - self.start > REPLAY_LIMIT + ROUNDING and len(self._items) > 1:
            self.start = self._items.popleft()[1]

    def drop_before(self, position: float) -> None:
        while self._items and self._items[0][1] < position - ROUNDING:
            self.start = self._items.popleft()[1]

    def cut(self, start: float, end: float) -> tuple[list[Any], Span]:
        """The whole frames that overlap this span, with its flushes, and the span they cover."""
        items: list[Any] = []
        began = first = last = self.start
        for item, ended in self._items:
            if type(item) is Flush:
                wanted = start - ROUNDING <= ended <= end + ROUNDING
            else:
                wanted = ended > start + ROUNDING and began < end - ROUNDING
            if wanted:
                first, last = first if items else began, ended
                items.append(item)
            began = ended
        return items, (first, last)

    def start_of_frame_at(self, position: float) -> float:
        ends = (ended for _, ended in self._items if ended <= position + ROUNDING)
        return max(ends, default=self.start)

    def has_sound(self, start: float, end: float) -> bool:
        frames = (item for item in self.cut(start, end)[0] if isinstance(item, rtc.AudioFrame))
        return any(data != bytes(len(data)) for data in (frame.data.tobytes() for frame in frames))
