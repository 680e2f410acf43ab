"""When a race asks the next provider too, when it gives up on one, and its sleep in between."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection
from typing import Any

from ..aio.waiting import Alarm
from . import limits
from .attempt import Attempt, OutputDue
from .pace import BACKUP_DELAY
from .request import Request


class Patience:
    def __init__(self, request: Request[Any]) -> None:
        self._request, self._loop = request, asyncio.get_running_loop()
        self.alarm = Alarm()

    def has_come(self, moment: float) -> bool:
        return moment <= self._loop.time() + limits.TIMER_ERROR

    def are_overdue(self, running: Collection[Attempt]) -> bool:
        return self.has_come(max(map(self._overdue_at, running)))

    def hopeless(self, running: Collection[Attempt]) -> list[Attempt]:
        """When one has had all its time, so have those that have timed out behind it."""
        spent = [attempt for attempt in running if self.has_come(self._hopeless_at(attempt))]
        if not spent or not self._request.is_all_repeatable():
            return []
        late = (a for a in running if a.due is OutputDue.CERTAINLY and not a.task.done())
        return [a for a in late if a in spent or a.silence >= self._request.timeout]

    async def wait(self, running: Collection[Attempt]) -> float:
        """Until woken, or the next look. Returns for how long the event loop was blocked."""
        blocked = await self.alarm.sleep_until(self._next_look(running))
        if blocked <= limits.LATE_CHECK:
            return 0.0
        # What arrived meanwhile has not been read yet.
        again = await self.alarm.sleep_until(self._loop.time() + limits.LATE_CHECK)
        return blocked + (again if again > limits.LATE_CHECK else 0.0)

    def _overdue_at(self, attempt: Attempt) -> float:
        request, delay = self._request, self._request.delay
        if attempt.task.done():  # with an empty answer
            return -math.inf
        if attempt.is_retrying and delay is not None and not attempt.has_led:
            return -math.inf
        if attempt.due < OutputDue.LIKELY or delay == math.inf:
            return math.inf
        timeout = max(request.timeout, delay or 0)
        if attempt.is_chain_step and not attempt.is_retrying:
            timeout = max(limits.CHAIN_TIMEOUTS * request.timeout, timeout)
            return attempt.silent_since + _less_earlier_silence(timeout, attempt)
        if (unusual_at := attempt.backup_at) < math.inf:
            unusual_at = max(unusual_at, attempt.times_out_at(BACKUP_DELAY))
        if attempt.has_led:
            may_pause = request.may_pause(attempt.provider)
            return min(unusual_at, math.inf if may_pause else attempt.times_out_at(timeout))
        if delay is None:
            return min(unusual_at, attempt.times_out_at(_less_earlier_silence(timeout, attempt)))
        return attempt.due_since + _less_earlier_silence(max(delay, limits.LEAST_LOOK), attempt)

    def _hopeless_at(self, attempt: Attempt) -> float:
        if attempt.due is not OutputDue.CERTAINLY or attempt.task.done():
            return math.inf
        since = max(attempt.certain_since, attempt.silent_since)
        return since + limits.LAST_TIMEOUT * self._request.timeout

    def _next_look(self, running: Collection[Attempt]) -> float:
        request, now = self._request, self._loop.time()
        overdue_at = max(map(self._overdue_at, running))
        # If they are overdue already, nobody can join, until a probe ends.
        moments = [now + limits.JOIN_CHECK if self.has_come(overdue_at) else overdue_at]
        for attempt in running:
            if (hopeless_at := self._hopeless_at(attempt)) > now + limits.TIMER_ERROR:
                moments.append(hopeless_at)
            if request.delay is not None and not attempt.has_led:
                # To notice in time a blocked loop, or that output has become due.
                moments.append(now + max(request.delay / 2, limits.LEAST_LOOK))
        return min(now + request.look_every, *moments)


def _less_earlier_silence(seconds: float, attempt: Attempt) -> float:
    """A caller who says "hello?" interrupts a silent request, and must not reset the clock."""
    return max(seconds - attempt.reporter.earlier_silence, min(seconds, limits.LEAST_WAIT))
