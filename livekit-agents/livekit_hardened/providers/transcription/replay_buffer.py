"""The caller's recent audio, kept for the next STT. A position is seconds since the first frame."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from livekit.agents.stt import RecognizeStream

from .limits import REPLAY_LIMIT

Flush = RecognizeStream._FlushSentinel
Span = tuple[float, float]

ROUNDING = 1e-4  # positions are sums of floats


class ReplayBuffer:
    def __init__(self) -> None:
        self.start = self.end = 0.0
        self.input_ended = False
        self._items: deque[tuple[Any, float]] = deque()  # frames and flushes, and where each ends

    def push(self, item: Any) -> None:
        if type(item) is not Flush:
            self.end += item.duration
        self._items.append((item, self.end))
        if self.end - self.start > REPLAY_LIMIT:
            self.drop_before(self.end - REPLAY_LIMIT)

    def drop_before(self, position: float) -> None:
        while self._items and self._items[0][1] <= position + ROUNDING:
            self.start = self._items.popleft()[1]

    def between(self, start: float, end: float) -> Iterator[tuple[Any, Span]]:
        """The frames that overlap this span, and the flushes after them, each with its own span."""
        began = self.start
        for item, ended in self._items:
            reach = ROUNDING if type(item) is Flush else -ROUNDING
            if ended > start + ROUNDING and began < end + reach:
                yield item, (began, ended)
            began = ended

    def has_sound(self, start: float, end: float) -> bool:
        frames = (item for item, _ in self.between(start, end) if type(item) is not Flush)
        return any(data != bytes(len(data)) for data in (frame.data.tobytes() for frame in frames))
