"""When one close, or one retry, runs out of `drain` and of `close`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from ...cleanup import budgets
from ...sessions import teardown_budget
from .call import Call
from .playout import playout_of


class Timing:
    def __init__(self, call: Call) -> None:
        self._call, self._budget = call, teardown_budget(call.session)
        self._loop = asyncio.get_running_loop()
        self._timers: list[asyncio.TimerHandle] = []
        self.started = self._loop.time()
        self.ends_at = math.inf

    def start_drain(self, on_expiry: Callable[[], None], *, credit_playout: bool) -> None:
        call, output = self._call, self._call.session.output.audio
        playout = playout_of(output) if output and credit_playout else None
        played_before = playout.played() if playout else 0.0

        def check() -> None:
            if call.forced:
                return
            played = playout.played() - played_before if playout else 0.0
            drain_ends = self.started + self._budget.drain + min(played, budgets.MAX_PLAYOUT_CREDIT)
            if call.limit < math.inf:  # releasing gets its budget, or else half of what there is
                there_is = call.limit - max(self.started, call.limited_at)
                drain_ends = min(drain_ends, call.limit - min(self._budget.close, there_is / 2))
            left = drain_ends - self._loop.time()
            if left < 0.001:
                on_expiry()
            elif left < math.inf:
                self.later(max(left, budgets.REPEAT) if played else left, check)

        call.on_limit = check
        self.later(0, check)

    def start_close(self) -> float:
        """Put every wait on the `close` budget, if it is not yet. Returns the seconds left."""
        call, now = self._call, self._loop.time()
        allowed = max(0.0, min(self._budget.close, call.limit - now)) + budgets.SLACK
        self.ends_at = min(self.ends_at, now + allowed)
        left = self.ends_at - now
        call.deadline.set(self.ends_at - budgets.reaping_time(left))
        call.on_limit = self.start_close
        return left

    def later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._loop.call_later(delay, callback))

    def stop(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self._call.on_limit, self._call.deadline.at = None, math.inf
