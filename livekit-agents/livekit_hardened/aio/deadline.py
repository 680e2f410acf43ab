"""A deadline that is set late, and that nested waits share out between them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import internals

_enclosing: ContextVar[Share | None] = ContextVar("livekit_hardened.share", default=None)

# However late it is, a wait gets these turns of the loop, which is all that a healthy step needs.
# Otherwise a loop that lags, as when hundreds of sessions close at once, would fail healthy steps.
_GRACE_TURNS = 25
_INTERRUPT_AGAIN = 0.005


class OutOfTime(asyncio.CancelledError):
    """Raised at the await that a `Share` gives up on. Code in between sees a cancellation."""


def leave_enclosing() -> None:
    """For a task that does not belong to the block in which it was created."""
    _enclosing.set(None)


class Deadline:
    """Unlimited, and costing no timers, until `set`."""

    def __init__(self) -> None:
        self.at = math.inf
        self._shares: dict[Share, None] = {}
        self._is_held: Callable[[], bool] = bool

    def set(self, at: float) -> None:
        self.at = at
        for share in self._shares:  # outer before inner
            share.arm()

    def hold_while(self, condition: Callable[[], bool]) -> None:
        """Meanwhile no block runs out of time. The caller makes up for it with `postpone`."""
        self._is_held = condition

    def postpone(self, seconds: float) -> None:
        self.at += seconds
        for share in self._shares:
            share._at += seconds
            share._start_timer()

    def lift(self) -> None:
        """Blocks entered from now on are unlimited again."""
        self.at, self._is_held = math.inf, bool

    def left(self) -> float:
        """Seconds until the enclosing block is out of time."""
        return max(0.0, self._limit(_enclosing.get()) - asyncio.get_running_loop().time())

    def _limit(self, share: Share | None) -> float:
        return share._at if share and share in self._shares else self.at


class Share:
    """A `with` block that is left after `fraction` of the time that the enclosing block has.

    However many waits hang, each later one still gets some time, and all fit the deadline. What the
    block was awaiting is not cancelled. It must not run code that swallows cancellation.
    """

    def __init__(
        self, deadline: Deadline, fraction: float = 0.5, on_expiry: Callable[[], None] | None = None
    ) -> None:
        self._deadline, self._fraction, self._on_expiry = deadline, fraction, on_expiry
        self._at = math.inf
        self._timer: asyncio.Handle | None = None
        self._inner = 0
        self._raised: list[OutOfTime] = []

    def __enter__(self) -> None:
        self._task: Any = asyncio.current_task()
        outer = self._before = _enclosing.get()
        self._outer = outer if outer in self._deadline._shares else None
        if self._outer:
            self._outer._inner += 1
        _enclosing.set(self)
        self._deadline._shares[self] = None
        if self._deadline.at < math.inf or (self._outer and self._outer._at < math.inf):
            self.arm()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        del self._deadline._shares[self]
        if self._timer is not None:
            self._timer.cancel()
        _enclosing.set(self._before)
        if self._outer:
            self._outer._inner -= 1
            if self._outer._at < math.inf:
                self._outer._start_timer()
        expired = error in self._raised
        # Tasks created in the block keep this object in their context.
        self._task = self._before = self._outer = self._on_expiry = self._timer = None
        self._raised.clear()
        return expired

    def arm(self) -> None:
        if (limit := self._deadline._limit(self._outer)) < math.inf:
            now = self._task.get_loop().time()
            self._at = min(self._at, now + max(0.0, limit - now) * self._fraction)
            self._start_timer()

    def _start_timer(self) -> None:
        if self._task is not None and self._at < math.inf:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._task.get_loop().call_at(self._at, self._expire, _GRACE_TURNS)

    def _expire(self, turns: int) -> None:
        loop = self._task.get_loop()
        if self._inner:  # the innermost wait gives up first, and leaving it restarts this timer
            return
        if turns:
            self._timer = loop.call_soon(self._expire, turns - 1)
            return
        if not self._deadline._is_held() and internals.interrupt(self._task, error := OutOfTime()):
            if not self._raised and self._on_expiry is not None:
                self._on_expiry()
            self._raised.append(error)
        # Again, in case a `finally` on the way out waits for the same thing.
        self._timer = loop.call_later(_INTERRUPT_AGAIN, self._expire, _GRACE_TURNS)
