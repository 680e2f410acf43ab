"""When one close, or one retry, runs out of `drain` and of `close`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from ... import budgets
from ...call.api import teardown_budget
from ...call.call import Call
from ...call.playout import playout_of
from .steps import budget_of, contained


class Timing:
    def __init__(self, call: Call) -> None:
        self._call, is_retry = call, call.ledger.close_has_begun
        self.budget = teardown_budget(call.session) if is_retry else budget_of(call)
        self._loop = asyncio.get_running_loop()
        self._timers: list[asyncio.TimerHandle] = []
        self.started = self._loop.time()
        self.ends_at = math.inf

    def start_drain(self, on_expiry: Callable[[], None], *, credit_playout: bool) -> None:
        """Call `on_expiry` when `drain` has run out, and `close` has begun."""
        call, output = self._call, self._call.session.output.audio
        playout = playout_of(output) if output and credit_playout else None
        played_before = playout.played() if playout else 0.0

        def time_left() -> float:
            played = playout.played() - played_before if playout else 0.0
            drain_ends = self.started + self.budget.drain + min(played, budgets.MAX_PLAYOUT_CREDIT)
            if call.limit < math.inf:  # releasing gets its budget, or else half of what there is
                there_is = call.limit - max(self.started, call.limited_at)
                drain_ends = min(drain_ends, call.limit - min(self.budget.close, there_is / 2))
            left = drain_ends - self._loop.time()
            return max(left, budgets.REPEAT) if played and left >= 0.001 else left

        def check() -> None:
            if call.forced:
                return
            left = self.started + self.budget.drain - self._loop.time()
            with contained(call, "timing the close"):
                left = time_left()
            if left < 0.001:
                # First of all, so that the waits are bounded even if the rest raises.
                call.deadline.set(self._loop.time() + self.budget.close + budgets.SLACK)
                with contained(call, "forcing the close"):
                    call.note_forced()
                    self.start_close()
                    on_expiry()
            elif left < math.inf:
                self._timers.append(self._loop.call_later(left, check))

        call.watch_limit(check)
        self.later(0, check)

    def start_close(self) -> None:
        """Put every wait on the `close` budget, if it is not yet."""
        call, now = self._call, self._loop.time()
        allowed = max(0.0, min(self.budget.close, call.limit - now)) + budgets.SLACK
        self.ends_at = min(self.ends_at, now + allowed)
        call.deadline.set(self.ends_at - budgets.reaping_time(self.ends_at - now))
        call.watch_limit(self.start_close)

    def after_unwinding(self, callback: Callable[[], None]) -> None:
        """When what has been cancelled has had its share of `close` to end by itself."""

        def run() -> None:
            with contained(self._call, "ending the replies"):
                callback()

        left = self.ends_at - self._loop.time()
        self.later(min(left * budgets.UNWIND_SHARE, budgets.MAX_UNWIND), run)

    def later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._loop.call_later(delay, callback))

    def stop(self) -> None:
        for timer in self._timers:
            timer.cancel()
