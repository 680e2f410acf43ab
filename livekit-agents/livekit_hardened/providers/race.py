"""One request, raced between an adapter's providers. See docs/failover.md.

Each attempt runs in a task of its own. The first to give content becomes the *leader*: its output
goes straight to the consumer, and the others are cancelled. `Race.run` starts and ends attempts.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import Any

from livekit.agents import APIConnectionError, APIStatusError, APITimeoutError

from ..call.tasks import Role, note_cancelled
from ..patching import log_own_error
from ..settings import logger
from . import limits
from .attempt import Attempt
from .background import spawn
from .health import HealthReporter
from .hedging import hedge_delay
from .request import OutputDue, Request


class Race:
    def __init__(self, request: Request[Any]) -> None:
        self._request, self._health = request, request.health
        self._loop = asyncio.get_running_loop()
        self._delay = hedge_delay(self._health.adapter)
        self._order = request.order()
        """Indexed by *place*, since one provider may be listed twice."""
        self._raceable = [request.may_race(provider) for provider in self._order]
        self._all_down = not any(map(self._health.available, self._order))
        if self._all_down and all(self._raceable):
            # Or one that always dies in mid-output would keep the others from ever being asked.
            self._order = sorted(self._order, key=self._health.failed_at)
        self._running: dict[Attempt, int] = {}
        """With their places, in the order in which they were asked."""
        self._failed: dict[int, HealthReporter] = {}
        self._have_led: set[int] = set()
        self._probed = 0
        self._leader: Attempt | None = None
        self._was_hedged = False
        self._news = self._loop.create_future()

    async def run(self) -> Attempt:
        """Returns the attempt whose output was delivered. If that broke off, it has an `error`."""
        try:
            while True:
                if answer := self._drop_failures() or await self._finished():
                    return answer
                place = self._next_place()
                if not self._running:
                    self._probe_before(place)
                    if place is None:
                        labels = [provider.label for provider in self._order]
                        raise APIConnectionError(
                            f"all {self._health.kind.upper()}s failed ({labels})"
                        )
                    self._ask(place)
                elif place is not None and self._has_come(self._hedge_at()):
                    self._ask(place)
                await self._wait()
        finally:
            await self._interrupt()

    # Whom to ask, and when

    def _next_place(self) -> int | None:
        """Those that are available come first. One that is down may have recovered unseen."""
        taken = {*self._running.values(), *self._have_led}
        places = [place for place in range(len(self._order)) if place not in taken]
        available = [p for p in places if self._health.available(self._order[p])]
        untried = [p for p in places if p not in self._failed]
        if self._running:
            well = [p for p in available if p in untried or self._failed[p].has_recovered]
            return next((p for p in (*well, *untried) if self._may_join(p)), None)
        as_stock = [p for p in untried if self._all_down or p in available]
        return next(iter(as_stock or [p for p in untried if self._raceable[p]]), None)

    def _may_join(self, place: int) -> bool:
        if not all(self._raceable[p] for p in (place, *self._running.values())):
            return False
        if self._leader and not self._request.may_start_over():
            return False
        provider = self._order[place]
        is_busy = self._health.is_probing(provider, self._request.probe_field) or any(
            attempt.provider is provider for attempt in self._running
        )
        return not is_busy or self._request.may_ask_twice(provider)

    def _hedge_at(self) -> float:
        """When every running attempt will be overdue."""
        return max(map(self._overdue_at, self._running))

    def _overdue_at(self, attempt: Attempt) -> float:
        request, delay = self._request, self._delay
        if attempt.task.done():  # with an empty answer
            return -math.inf
        is_starting = attempt is not self._leader
        if is_starting and attempt.is_retrying and delay is not None:
            return -math.inf
        if attempt.due is OutputDue.NO or delay == math.inf:
            return math.inf
        if not is_starting:
            return attempt.times_out_at(max(request.timeout, delay or 0))
        if delay is None or request.in_tool_chain:
            return attempt.times_out_at(self._shortened(max(request.timeout, delay or 0), attempt))
        return attempt.due_since + self._shortened(max(delay, limits.TEXT_CHECK), attempt)

    def _shortened(self, seconds: float, attempt: Attempt) -> float:
        """A caller who says "hello?" interrupts a silent request, and must not reset the clock."""
        return max(seconds - attempt.reporter.earlier_silence, min(seconds, limits.LEAST_WAIT))

    def _hopeless_at(self, attempt: Attempt) -> float:
        if attempt.task.done() or not self._raceable[self._running[attempt]]:
            return math.inf
        return attempt.certain_since + limits.LAST_TIMEOUT * self._request.timeout

    def _probe_before(self, place: int | None) -> None:
        """As stock does: those that a request passes on its way to one that works."""
        passed = self._order[self._probed : place]
        self._probed += len(passed)
        with _guarded("starting probes"):
            for provider in passed:
                if not self._health.available(provider):
                    self._request.probe(provider)

    # Running an attempt

    def _ask(self, place: int) -> None:
        attempt = Attempt(self._request, self._order[place], on_news=self._wake)
        if self._running:
            *_, behind = self._running
            logger.info(
                "%s is silent; asking %s too", behind.provider.label, attempt.provider.label
            )
            self._was_hedged = attempt.is_raced = True
        self._running[attempt] = place
        attempt.task = spawn(self._read(attempt), attempt.name, Role.SPEECH)
        attempt.task.add_done_callback(self._wake)
        attempt.due = self._request.output_due(attempt)

    async def _read(self, attempt: Attempt) -> None:
        attempt.begin()
        request = self._request
        try:
            async with contextlib.aclosing(request.ask(attempt)) as outputs:
                async for output in outputs:
                    if attempt not in self._running:  # it has ignored its cancellation
                        return
                    if attempt is self._leader:
                        attempt.note_output()
                        request.deliver(output)
                        if len(self._running) > 1:  # it had only paused
                            self._drop_rivals(attempt)
                        continue
                    attempt.held.append(output)
                    is_full = len(attempt.held) >= limits.HELD_OUTPUTS
                    if request.is_content(attempt, output) or is_full:
                        attempt.reporter.answered()
                        await self._lead(attempt)
        except Exception as error:  # upstream has logged it
            attempt.fail(error)

    async def _lead(self, attempt: Attempt) -> None:
        self._leader = attempt
        self._have_led.add(self._running[attempt])
        self._drop_rivals(attempt)
        await self._request.begin_output(attempt)
        attempt.note_output()
        for output in attempt.held:
            self._request.deliver(output)
        attempt.held.clear()

    # Ending an attempt

    async def _finished(self) -> Attempt | None:
        """The leader, once it has ended; or an empty answer, if nobody may have more to say."""
        patience = self._request.empty_answer_waits * self._request.timeout
        for attempt in self._running:
            if attempt.task.done() and self._leader is None:
                await self._lead(attempt)
            elif attempt.task.done() and self._leader is attempt:
                with _guarded("marking a provider up"):
                    attempt.reporter.won()
                    attempt.reporter.served()
            elif self._has_come(attempt.due_since + patience):
                continue
            else:
                return None
            self._leader = None
            del self._running[attempt]
            return attempt
        return None

    def _drop_failures(self) -> Attempt | None:
        """Returns the leader if it has failed and nobody may take over."""
        if any(self._has_come(self._hopeless_at(attempt)) for attempt in self._running):
            self._give_up()
        for attempt in list(self._running):
            if attempt.task.cancelled():  # by a forced close, or by its plugin
                if len(self._running) == 1 or attempt is self._leader:
                    raise asyncio.CancelledError
                del self._running[attempt]
            elif attempt.error:
                self._note_failure(attempt)
                if attempt is self._leader:
                    self._leader = None
                    if attempt.is_complete:
                        attempt.error = None
                    if attempt.is_complete or not self._request.may_start_over():
                        return attempt
        return None

    def _give_up(self) -> None:
        """When one has had all its time, so have those that have timed out behind it."""
        timeout = self._request.timeout
        for attempt in self._running:
            is_late = attempt.due is OutputDue.CERTAINLY and not attempt.task.done()
            if self._has_come(self._hopeless_at(attempt)) or (
                is_late and attempt.silence >= timeout
            ):
                seconds = self._loop.time() - attempt.certain_since
                message = f"{attempt.provider.label} was silent for {seconds:.3g} s"
                logger.warning("%s", message)
                attempt.fail(APITimeoutError(message, retryable=False))  # output may have begun

    def _note_failure(self, attempt: Attempt) -> None:
        self._failed[place := self._running[attempt]] = attempt.reporter
        self._drop(attempt)
        # A model may refuse to go on from another's tool call, and yet be well.
        error, is_outsider = attempt.error, self._request.in_tool_chain and place > 0
        if not (is_outsider and isinstance(error, APIStatusError) and error.status_code == 400):
            with _guarded("marking a provider down"):
                attempt.reporter.failed()

    def _drop_rivals(self, winner: Attempt) -> None:
        asked = list(self._running)
        losers = [attempt for attempt in asked if attempt is not winner]
        for loser in losers:
            self._drop(loser)
        with _guarded("ending a race"):
            if self._was_hedged:
                self._health.count_race(winner.provider, [loser.provider for loser in losers])
            for loser in losers:
                if loser.error or (loser.is_retrying and self._may_suspect()):
                    loser.reporter.failed()
                elif asked.index(loser) < asked.index(winner) and self._may_suspect():
                    loser.reporter.lost()  # one that was asked later had no fair chance
        self._was_hedged = False

    def _may_suspect(self) -> bool:
        """To mark one down without proof could send the next request to an unknown model."""
        return all(self._raceable)

    def _drop(self, attempt: Attempt) -> None:
        """Nobody waits for it to end."""
        del self._running[attempt]
        if attempt.task.done():
            return
        if not attempt.is_closing:
            attempt.is_raced = True
            note_cancelled([attempt.task])
            attempt.task.cancel()
            attempt.task.add_done_callback(attempt.count_usage)
        self._health.background.finish_in_background(attempt.task, attempt.name)

    async def _interrupt(self) -> None:
        """End whatever still runs, as when the caller has interrupted the reply."""
        if not (attempts := list(self._running)):
            return
        with _guarded("noting a silence"):
            for attempt in attempts:
                self._note_interruption(attempt)
        # Stock would be cancelling one too, and waiting for it to close.
        main = self._leader or attempts[0]
        is_waited_for = main is self._leader or not self._raceable[self._running[main]]
        for attempt in attempts:
            if attempt is not main or (main.is_raced and not is_waited_for):
                self._drop(attempt)
        if self._running.pop(main, None) is not None:
            note_cancelled([main.task])
            main.task.cancel()
        if is_waited_for:
            await asyncio.gather(main.task, return_exceptions=True)
        else:
            self._health.background.finish_in_background(main.task, main.name)
            await asyncio.wait([a.task for a in attempts], timeout=limits.FAILED_CLOSE_WAIT)

    def _note_interruption(self, attempt: Attempt) -> None:
        if attempt.task.done():
            return
        attempt.observe()
        if attempt is not self._leader:
            attempt.reporter.interrupted(attempt.silence)
        elif attempt.silence < limits.LEAST_WAIT:
            attempt.reporter.won()
        elif self._may_suspect() and self._delay != math.inf:
            attempt.reporter.trailed_off(attempt.silence / self._request.timeout)

    # Keeping time

    async def _wait(self) -> None:
        """Until an attempt has news, or it is time to look at the clocks."""
        blocked = await self._sleep(self._pause())
        if blocked:  # what arrived meanwhile has not been read yet
            blocked += await self._sleep(limits.LATE_CHECK)
        with _guarded("timing a request"):
            for attempt in self._running:
                attempt.observe(blocked)

    def _pause(self) -> float:
        now, pause = self._loop.time(), min(limits.SILENCE_CHECK, self._request.timeout / 10)
        is_waiting_for_text = any(attempt.due is OutputDue.NO for attempt in self._running)
        if is_waiting_for_text and self._leader is None and self._delay is not None:
            pause = min(pause, limits.TEXT_CHECK)
        moments = [self._hedge_at(), *map(self._hopeless_at, self._running)]
        return min([pause, *(moment - now for moment in moments if not self._has_come(moment))])

    async def _sleep(self, seconds: float) -> float:
        """Returns for how long the event loop was blocked, which is no provider's silence."""
        timer = self._loop.call_at(due := self._loop.time() + seconds, self._wake)
        try:
            await self._news
        finally:
            timer.cancel()
        self._news = self._loop.create_future()
        late = self._loop.time() - due
        return late if late > limits.LATE_CHECK else 0.0

    def _wake(self, _: object = None) -> None:
        if not self._news.done():
            self._news.set_result(None)

    def _has_come(self, moment: float) -> bool:
        return moment <= self._loop.time() + 1e-6  # a timer may fire a rounding error early


@contextlib.contextmanager
def _guarded(place: str) -> Iterator[None]:
    """Bookkeeping must never cost an answer."""
    try:
        yield
    except Exception:
        log_own_error(place)
