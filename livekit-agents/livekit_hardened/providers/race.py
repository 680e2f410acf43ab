"""One request, raced between an adapter's providers. See docs/failover.md.

Each attempt runs in a task of its own. The first to give content becomes the *leader*: its output
goes straight to the consumer, and the others are cancelled. `Race.run` starts and ends attempts;
`Lineup` says whom to ask, and `Patience` when.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from typing import Any

from livekit.agents import APIConnectionError, APIStatusError, APITimeoutError

from ..aio.waiting import now, wait_until
from ..runtime.logs import guard, logger
from ..session.tasks import Role, note_cancelled
from . import limits
from .attempt import Attempt
from .background import spawn
from .lineup import Lineup
from .patience import Patience
from .request import Request


class Race:
    def __init__(self, request: Request[Any]) -> None:
        self._request, self._health = request, request.health
        self._lineup = Lineup(request)
        self._patience = Patience(request)
        self._running: list[Attempt] = []
        """In the order in which they were asked."""
        self._leader: Attempt | None = None
        self._was_hedged = False

    async def run(self) -> Attempt:
        """Returns the attempt whose output was delivered. If that broke off, it has an `error`."""
        try:
            while True:
                if not self._running:
                    self._ask_next()
                elif self._patience.are_overdue(self._running):
                    self._ask_one_more()
                blocked = await self._patience.wait(self._running)
                with guard("timing a request"):
                    for attempt in self._running:
                        attempt.observe(blocked)
                if answer := self._drop_failures() or await self._finished():
                    return answer
        finally:
            if self._running:
                await self._interrupt()

    # Running an attempt

    def _ask_next(self) -> None:
        place = self._lineup.next_alone()
        if place != 0:
            with guard("starting probes"):
                self._lineup.probe_before(place)
        if place is None:
            labels = [provider.label for provider in self._health.providers]
            raise APIConnectionError(f"all {self._health.kind.upper()}s failed ({labels})")
        self._ask(place)

    def _ask_one_more(self) -> None:
        if self._leader and (self._request.has_called_tool or not self._request.may_start_over()):
            return
        if (place := self._lineup.next_beside(self._running)) is not None:
            labels = self._running[-1].provider.label, self._lineup.order[place].label
            logger.info("%s has not answered; asking %s too", *labels)
            self._was_hedged = True
            self._ask(place)

    def _ask(self, place: int) -> None:
        attempt = Attempt(
            self._request, self._lineup.order[place], on_news=self._patience.alarm.ring
        )
        attempt.is_raced = attempt.is_extra = bool(self._running)
        attempt.due = self._request.output_due(attempt)
        self._lineup.note_asked(place, attempt)
        self._running.append(attempt)
        attempt.task = spawn(self._read(attempt), attempt.name, Role.SPEECH)
        attempt.task.add_done_callback(self._patience.alarm.ring)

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
                    attempt.hold(output)
                    is_full = len(attempt.held) >= limits.HELD_OUTPUTS
                    if request.is_content(attempt, output) or is_full:
                        attempt.reporter.end_silence()
                        await self._lead(attempt)
        except Exception as error:  # upstream has logged it
            attempt.fail(error)
        attempt.on_news()  # a turn of the event loop sooner than the task's callback

    async def _lead(self, attempt: Attempt) -> None:
        self._leader, attempt.has_led = attempt, True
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
                with guard("marking a provider up"):
                    attempt.reporter.won()
                    if self._request.is_up_once_served(attempt.provider):
                        attempt.reporter.served()
            elif self._patience.has_come(attempt.due_since + patience):
                continue
            else:
                return None
            self._leader = None
            self._running.remove(attempt)
            return attempt
        return None

    def _drop_failures(self) -> Attempt | None:
        """Returns the leader if it has failed and nobody may take over."""
        for attempt in (hopeless := self._patience.hopeless(self._running)):
            message = f"{attempt.provider.label} was silent for too long"
            logger.warning("%s", message)
            attempt.fail(APITimeoutError(message, retryable=False))  # its output may have begun
        for attempt in list(self._running):
            if attempt.task.cancelled():  # by a forced close, or by its plugin
                if len(self._running) == 1 or attempt is self._leader:
                    raise asyncio.CancelledError
                attempt.fail(APIConnectionError("the request was cancelled"))
            if attempt.error:
                self._note_failure(attempt)
                if attempt is self._leader:
                    self._leader = None
                    if attempt.is_complete:
                        attempt.error = None
                    would_repeat = attempt in hopeless and self._request.has_called_tool
                    if attempt.is_complete or would_repeat or not self._request.may_start_over():
                        return attempt
        return None

    def _note_failure(self, attempt: Attempt) -> None:
        self._drop(attempt)
        # A model may refuse to go on from another's tool call, and yet be well.
        is_outsider = self._request.in_tool_chain and not attempt.is_chain_step
        is_refusal = isinstance(attempt.error, APIStatusError) and attempt.error.status_code == 400
        if self._lineup.counts(attempt) and not (is_outsider and is_refusal):
            with guard("marking a provider down"):
                attempt.reporter.failed(in_mid_output=attempt.has_led and not attempt.is_complete)

    def _drop_rivals(self, winner: Attempt) -> None:
        if len(asked := list(self._running)) == 1 and not self._was_hedged:
            return
        losers = [attempt for attempt in asked if attempt is not winner]
        for loser in losers:
            self._drop(loser)
        with guard("ending a race"):
            if self._was_hedged:
                self._health.count_race(winner.provider, [loser.provider for loser in losers])
            # To mark one down without proof could send the next request to an unknown model.
            may_suspect = self._request.is_all_repeatable()
            for loser in losers:
                loser.reporter.end_silence()  # the caller has been answered
                has_failed = loser.error or (loser.is_retrying and may_suspect)
                if has_failed and self._lineup.counts(loser):
                    loser.reporter.failed()
                elif asked.index(loser) < asked.index(winner) and may_suspect:
                    loser.reporter.lost()  # one that was asked later had no fair chance
        self._was_hedged = False

    def _drop(self, attempt: Attempt) -> None:
        """Nobody waits for it to end."""
        self._running.remove(attempt)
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
        attempts = list(self._running)
        with guard("noting a silence"):
            for attempt in attempts:
                self._note_interruption(attempt)
        # Stock would be cancelling one too, and waiting for it to close.
        main = self._leader or attempts[0]
        is_waited_for = main is self._leader or not self._request.may_race(main.provider)
        for attempt in attempts:
            if attempt is not main or (main.is_raced and not is_waited_for):
                self._drop(attempt)
        if main in self._running:
            self._running.remove(main)
            note_cancelled([main.task])
            main.task.cancel()
        if is_waited_for:
            await asyncio.gather(main.task, return_exceptions=True)
        else:
            self._health.background.finish_in_background(main.task, main.name)
            await wait_until([a.task for a in attempts], now() + limits.FAILED_CLOSE_WAIT)

    def _note_interruption(self, attempt: Attempt) -> None:
        if attempt.task.done():
            return
        attempt.observe()
        if attempt is not self._leader:
            attempt.reporter.interrupted(attempt.silence)
        elif attempt.silence < limits.LEAST_WAIT:
            attempt.reporter.won()
        elif self._request.is_all_repeatable() and self._request.delay != math.inf:
            attempt.reporter.trailed_off(attempt.silence / self._request.timeout)
