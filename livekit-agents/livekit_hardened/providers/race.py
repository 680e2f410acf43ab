"""One request, raced between an adapter's providers. See docs/failover.md.

Upstream's loop over the providers stays in charge of the output, the spans and the final error. It
gives each provider a turn, and the race is run during the first. If another provider wins, that
turn fails harmlessly and the loop comes to the winner, whose answer is waiting.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Generic, TypeVar

from livekit.agents import APITimeoutError

from ..aio import waits
from ..call.tasks import Role, note_cancelled
from ..patching import log_own_error
from ..settings import logger
from . import limits
from .attempt import Attempt, Debt, has_come
from .background import spawn
from .health import Health
from .hedging import hedge_delay
from .ticker import Ticker

_T = TypeVar("_T")

Ask = Callable[[Any], AsyncGenerator[_T, None]]
"""Makes the request of the given provider."""


class _NotServed(Exception):
    """Moves upstream's loop on to its next provider."""


class _Stalled(asyncio.CancelledError):
    """Any other error raised in a stream's reader would reach its metrics task too."""


class Race(Generic[_T]):
    """A subclass for each kind of request fills in the first five methods."""

    def __init__(self, health: Health, timeout: float, *, is_probe: bool = False) -> None:
        self.health, self.is_probe = health, is_probe
        self.attempts: list[Attempt] = []
        self.cut_short_by: Exception | None = None
        """The error of a winner that failed, unless another has taken over since."""
        self.timeout = timeout if timeout and timeout > 0 else math.inf
        self._delay = None if is_probe else hedge_delay(health.adapter)
        self._loop = asyncio.get_running_loop()
        self._order: Sequence[Any] = ()
        self._turn = -1
        self._all_down = self._was_hedged = False
        self._failed: set[int] = set()
        self._unasked: list[int] = []
        self._running: list[Attempt] = []
        self._empty: Attempt | None = None
        self._winner: Attempt | None = None
        self._ask: Ask[_T]
        self._woken: asyncio.Future[None] | None = None
        self._reader: asyncio.Task[Any] | None = None
        self.ticker, self._was_late = Ticker(), False

    def is_content(self, output: _T) -> bool:
        raise NotImplementedError

    def usage_of(self, loser: Attempt, **fields: Any) -> object | None:
        """Metrics for a request that was cancelled before it reported any, with these fields."""
        raise NotImplementedError

    def debt(self, attempt: Attempt) -> Debt:
        return Debt.CERTAIN

    def note_output(self, output: _T, now: float) -> None:
        """Each output of the winner."""

    def note_winner(self, winner: Attempt) -> None:
        """Upstream takes the first provider to give anything for the one that serves."""

    def begin(self, order: Callable[[], Sequence[Any]] | None = None) -> None:
        """Call it in the same step as upstream's loop, which goes through `order()`."""
        self.health.stop_pretending()
        self._all_down = len(self.health.unavailable()) == len(self.health.providers)
        if not self._all_down:
            self.health.pretend(up=self.health.reserves())
        self._order = order() if order else self.health.providers

    async def turn(self, provider: Any, ask: Ask[_T]) -> AsyncGenerator[_T, None]:
        """The answer, if this provider is the one to give it."""
        winner = None
        try:
            self._begin_turn(provider)
            if self._winner is None:
                await self._run(ask)
            if self._winner is None or self._winner.provider is not provider:
                raise _NotServed
            winner, self.cut_short_by = self._winner, None
            self._reader, clock = asyncio.current_task(), self._loop.time
            for output in winner.held:
                self.note_output(output, clock())
                yield output
            if winner.outputs is not None:
                try:
                    async for output in winner.outputs:
                        winner.note_output(now := clock())
                        self.note_output(output, now)
                        yield output
                except _Stalled:
                    raise self._report_silence(winner) from None
            if winner.held:
                winner.reporter.served()
        except Exception as error:
            if winner is not None:
                self._winner, self.cut_short_by = None, None if winner.is_complete else error
                self._note_failure(winner)
            if not self.is_probe:
                coming = [self._winner.provider] if self._winner else self.health.reserves()
                self.health.pretend(up=coming, down=[provider])
            raise
        finally:
            if winner is not None:
                self._reader = None
                self.ticker.stop()

    async def probe(self, provider: Any, ask: Ask[_T]) -> AsyncGenerator[_T, None]:
        """A race of one, which ends sooner and marks nobody down."""
        self._order = [provider]
        try:
            async with contextlib.aclosing(self.turn(provider, ask)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        """End every attempt. The request may have been interrupted at any point."""
        self.ticker.stop()
        unwinding = [attempt.task for attempt in self._running]
        for attempt in list(self._running):
            self._cancel(attempt)
        winner, self._winner = self._winner, None
        for attempt in self.attempts:
            attempt.end()
        self.attempts, self._empty = [], None  # or only the collector would free the streams
        if winner is not None and winner.outputs is not None:
            await winner.outputs.aclose()
        if unwinding:
            await asyncio.wait(unwinding, timeout=limits.FAILED_CLOSE_WAIT)

    # Asking, winning and losing

    def _begin_turn(self, provider: Any) -> None:
        if not self.is_probe:
            self.health.stop_pretending()
        # By place, since one provider may be listed twice.
        later = range(self._turn + 1, len(self._order))
        self._turn = next((place for place in later if self._order[place] is provider), self._turn)

    async def _run(self, ask: Ask[_T]) -> None:
        """Until there is a winner, or everyone from this turn on has failed."""
        self._ask, self._empty, self._was_hedged = ask, None, False
        self._unasked = [p for p in range(self._turn, len(self._order)) if p not in self._failed]
        while self._winner is None:
            self._woken = self._loop.create_future()
            # Only ever from this task, whose session and span each attempt inherits.
            if (place := self._next_place()) is not None:
                self._start(place)
            elif not self._running:
                return
            self.ticker.start(self._check, min(limits.TEXT_CHECK, self.timeout))
            await self._woken

    def _next_place(self) -> int | None:
        """Those that are available come first, and then those that may only be slow."""
        health, order = self.health, self._order
        for place in self._unasked:
            if self._all_down or health.available(order[place]):
                return place
        reserves = health.reserves()
        return next((p for p in self._unasked if p == self._turn or order[p] in reserves), None)

    def _start(self, place: int) -> None:
        self._unasked.remove(place)
        reporter = self.health.reporter(self._order[place], probe=self.is_probe)
        attempt = Attempt(self, place, reporter, self._loop.time())
        if self._running:
            self._was_hedged = True
            behind = self._running[-1].provider.label
            logger.info("%s has not answered; asking %s too", behind, attempt.provider.label)
        self.attempts.append(attempt)
        self._running.append(attempt)
        attempt.task = spawn(self._enter(attempt), attempt.name, Role.SPEECH)
        attempt.task.add_done_callback(lambda _: self._note_end(attempt))
        if self.is_probe:
            self.health.background.keep_probe(attempt.task, attempt.name)

    async def _enter(self, attempt: Attempt) -> None:
        """In a task of its own, so that nobody need wait for it to take its cancellation."""
        attempt.begin()
        try:
            outputs = self._ask(attempt.provider)
            async for output in outputs:
                attempt.held.append(output)
                if self.is_content(output) or len(attempt.held) >= limits.HELD_OUTPUTS:
                    if attempt not in self._running:  # it has ignored its cancellation
                        await outputs.aclose()
                        return
                    attempt.outputs = outputs
                    self._win(attempt)
                    return
        except Exception:  # upstream has logged it
            if attempt in self._running:
                self._running.remove(attempt)
                self._note_failure(attempt)
                self._move_on()
            return
        if attempt in self._running:
            self._running.remove(attempt)
            self._empty = self._empty or attempt
            self._move_on()

    def _note_end(self, attempt: Attempt) -> None:
        """If it is still running, someone else has cancelled it: a forced close, or its plugin."""
        if attempt in self._running:
            self._running.remove(attempt)
            if not self._running and self._woken is not None:
                self._woken.cancel()

    def _move_on(self) -> None:
        """An attempt has ended without content."""
        empty = self._empty
        # An empty answer stands, unless a provider that was asked earlier may yet have more to say.
        if empty and not any(self._is_ahead(other, empty) for other in self._running):
            self._win(empty)
        elif self._running:
            self.ticker.hurry()
        else:
            self._wake()

    def _is_ahead(self, attempt: Attempt, other: Attempt) -> bool:
        return self.attempts.index(attempt) < self.attempts.index(other)

    def _win(self, winner: Attempt) -> None:
        now, self._winner = self._loop.time(), winner
        winner.note_output(now)
        losers = [attempt for attempt in self._running if attempt is not winner]
        for loser in losers:
            self._cancel(loser)
        self._running.clear()
        self._wake()
        try:
            winner.reporter.won()
            if len(self.attempts) > 1:
                self.note_winner(winner)
            if self._was_hedged:
                self.health.count_race(winner.provider, [loser.provider for loser in losers])
            for loser in losers:
                if loser.errored or has_come(loser.silent_at(), now - self.ticker.blocked()):
                    loser.reporter.failed(for_certain=False)
                elif self._is_ahead(loser, winner):  # one that started later had no fair chance
                    loser.reporter.lost()
        except Exception:
            log_own_error("ending a race")

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _note_failure(self, attempt: Attempt, *, for_certain: bool = True) -> None:
        self._failed.add(attempt.place)
        try:
            attempt.reporter.failed(for_certain=for_certain)
        except Exception:
            log_own_error("marking a provider down")

    def _cancel(self, attempt: Attempt) -> None:
        self._running.remove(attempt)
        note_cancelled([attempt.task])
        attempt.task.cancel()
        self.health.background.finish_in_background(attempt.task, attempt.name)
        if len(self.attempts) > 1:
            try:
                attempt.count_usage(self.usage_of)
            except Exception:
                log_own_error("counting a cancelled request")

    # Keeping time

    def _check(self) -> None:
        try:
            now, blocked = self._loop.time(), self.ticker.blocked()
            self._was_late = bool(blocked) and not self._was_late
            pause = min(limits.SILENCE_CHECK, self.timeout / 10)
            for attempt in [self._winner] if self._winner else self._running:
                attempt.observe(now, blocked, debt := self.debt(attempt))
                if debt is Debt.NONE and self._winner is None:
                    pause = min(pause, limits.TEXT_CHECK)
            if self._was_late:  # what arrived while the loop was blocked has not been read yet
                next_at = now + limits.LATE_CHECK
            elif self._winner:
                next_at = self._end_stall(self._winner, now)
            else:
                next_at = min(self._give_up(now), self._hedge(now))
            self.ticker.again(min(pause, max(next_at - now, 0.001)))
        except Exception:
            self.ticker.stop()
            log_own_error("timing a request")

    # Each of the next three returns when it has something more to do.

    def _hedge(self, now: float) -> float:
        """Ask the next provider if all those running are overdue."""
        due = max((attempt.overdue_at(self._delay) for attempt in self._running), default=math.inf)
        if not has_come(due, now):
            return due
        if self._next_place() is not None:
            self._wake()
        return math.inf

    def _give_up(self, now: float) -> float:
        """When one has had all its time, so have those that are silent behind it."""
        due = min((attempt.hopeless_at() for attempt in self._running), default=math.inf)
        if not has_come(due, now):
            return due
        for attempt in list(self._running):
            if has_come(min(attempt.hopeless_at(), attempt.stalled_at()), now):
                self._report_silence(attempt)
                self._cancel(attempt)
                self._note_failure(attempt, for_certain=False)
        self._move_on()
        return now

    def _end_stall(self, winner: Attempt, now: float) -> float:
        if winner.closing or winner.stalled or self._reader is None:
            return math.inf
        # A little late, so that a plugin's own timeout comes first, and with it any retry.
        if has_come(winner.stalled_at() + limits.SILENCE_CHECK, now):
            winner.look_for_activity(now)
        if has_come(due := winner.stalled_at() + limits.SILENCE_CHECK, now):
            winner.stalled = waits.interrupt(self._reader, _Stalled())
        return due

    def _report_silence(self, attempt: Attempt) -> APITimeoutError:
        seconds = self._loop.time() - attempt.owed_since
        message = f"{attempt.provider.label} was silent for {seconds:.3g} s"
        (logger.debug if self.is_probe else logger.warning)("%s", message)
        return APITimeoutError(message, retryable=False)  # a retry would repeat what has gone out
