"""A repeating timer that knows for how long the event loop was blocked."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from . import limits


class Ticker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._tick: Callable[[], None] | None = None

    def start(self, tick: Callable[[], None], seconds: float) -> None:
        """Call `tick` in at most `seconds`. It must ask for each further tick with `again`."""
        if self._tick is None:
            self._tick = tick
            self.again(seconds)
        else:
            self.hurry(seconds)

    def again(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._tick is not None:
            self._due = self._loop.time() + seconds
            self._timer = self._loop.call_at(self._due, self._tick)

    def hurry(self, seconds: float = 0.0) -> None:
        # An overdue tick is kept, or the time that it measures would be lost.
        if self._loop.time() + seconds < self._due:
            self.again(seconds)

    def stop(self) -> None:
        self._tick = None
        self.again(0)

    def blocked(self) -> float:
        """For how long the next tick, or the one that is running, has been held up."""
        late = self._loop.time() - self._due
        return late if self._tick is not None and late > limits.LATE_CHECK else 0.0
