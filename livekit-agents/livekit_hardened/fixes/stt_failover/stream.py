"""A stream of the STT adapter, in place of upstream's loop.

The first available provider serves it. To mark one down takes proof: an error, a third lost race in
a row, or a loss while it was reading nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from livekit.agents import APIConnectionError, APITimeoutError
from livekit.agents.log import logger as upstream_logger
from livekit.agents.stt import STT, SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream

from ...aio.waiting import Task, now, wait_until
from ...patching import upstream_is_at_least
from ...providers.background import end_tasks
from ...providers.health import Health
from ...providers.hedging import hedge_delay
from ...providers.limits import FAILED_CLOSE_WAIT
from ...providers.pace import BACKUP_DELAY, LEAST_DELAY
from ...providers.transcription import limits
from ...providers.transcription.connection import Connection
from ...providers.transcription.owed import Utterance
from ...providers.transcription.repeats import text_of
from ...providers.transcription.replay_buffer import ROUNDING, Span
from ...providers.transcription.transcriber import Transcriber
from ...runtime.logs import guard, logger
from . import batch


class _EndedEarly(APIConnectionError):
    """A provider's stream has ended without an error, while its input was open."""


class Failover(Transcriber):
    """It outlasts one `run`, which upstream retries after every provider has failed."""

    outer: FallbackRecognizeStream

    def __init__(self, outer: FallbackRecognizeStream, health: Health) -> None:
        adapter = outer._fallback_adapter
        super().__init__(outer, adapter._attempt_timeout, hedge_delay(adapter), health.background)
        if self.timeout <= LEAST_DELAY + BACKUP_DELAY:  # the backup is wanted sooner than that
            self.deadlines.may_pace = False
        self._health = health
        self._failures = Counter[int]()  # by id, since a provider last worked
        self._error: Exception | None = None
        self._probes: dict[int, Task] = {}
        self._ask_next_at = 0.0
        self._ask_again_at: dict[int, float] = {}
        self._plays_until, self._paced = now(), 0.0
        self._is_finished = self._has_overflowed = self._was_false_alarm = False

    async def run(self) -> None:
        channel = self.outer._input_ch
        self._failures.clear()
        try:
            self.replace_serving()
            while not channel.empty():
                self.push(channel.recv_nowait())
            # Straight through: waking a task costs more for each frame.
            vars(channel).update(send_nowait=self.push, close=self._end_input)
            if channel.closed:
                self._end_input()
            while self.serving and not self._is_finished:
                await self.review_and_sleep()
        finally:
            vars(channel).pop("send_nowait", None)
            vars(channel).pop("close", None)
            await self._close()
        if not (self._is_finished or isinstance(self._error, _EndedEarly)):
            labels = [provider.label for provider in self._health.providers]
            raise APIConnectionError(f"all STTs failed ({labels})")

    async def _close(self) -> None:
        self.dismiss_rivals()
        tasks = [*self._probes.values(), *([self.serving.reader] if self.serving else [])]
        for task in tasks:
            task.cancel()
        try:
            if self.serving:
                await self.serving.stream.__aexit__(None, None, None)
        finally:
            await end_tasks({task: task.get_name() for task in tasks})
            await wait_until(self.closing, now() + FAILED_CLOSE_WAIT)

    # The caller's audio

    def tidy(self) -> None:
        super().tidy()
        self._note_pace()
        if self.owed.read < self.buffer.start - ROUNDING and not self._has_overflowed:
            self._has_overflowed = True
            message = "more than %g s of audio is waiting for an STT; a failover loses the oldest"
            logger.warning(message, limits.REPLAY_LIMIT)

    def _note_pace(self) -> None:
        """A recording may be pushed at once, to a server that works no faster than it plays."""
        added, self._paced = self.buffer.end - self._paced, self.buffer.end
        self._plays_until = max(self._plays_until + added, now())

    def _end_input(self) -> None:
        channel, owed, end = self.outer._input_ch, self.owed, self.buffer.end
        type(channel).close(channel)
        if self.buffer.input_ended:
            return
        self.buffer.input_ended, self.deadlines.last_progress = True, now()
        for connection in self.live:
            connection.end_input()
        self.alarm.ring()
        self._note_pace()
        if self.deadlines.set_delay is None:
            self.deadlines.not_before = self._plays_until
        with guard("ending an STT's input"):
            if owed.current or not owed.has_vad:
                last = owed.begin(owed.settled)
                last.flushed_at = now()
                owed.end(last, end, end)

    # Who is asked

    def review(self, serving: Connection, moment: float) -> Iterable[float]:
        if not serving.is_live:
            return super().review(serving, moment)
        if moment >= (gives_up_at := self._gives_up_at(serving)):
            has_failed = self.owed.has_interim_words or serving.unread_since() < math.inf
            self.on_end(
                serving, APITimeoutError("it was silent for too long") if has_failed else None
            )
            return ()
        times = super().review(serving, moment)
        self._review_probes(serving.provider)
        # At least once a timeout, since a stall can begin with any frame, unannounced.
        return [*times, gives_up_at, self._stalls_at(serving), moment + self.timeout]

    def is_late(self, serving: Connection, overdue: list[Utterance], moment: float) -> bool:
        return bool(overdue) or moment >= self._stalls_at(serving)

    def _stalls_at(self, serving: Connection) -> float:
        """Not after a short hedge delay, since a provider reads nothing while it connects."""
        return serving.unread_since() + max(self.timeout, self.deadlines.set_delay or 0)

    def _gives_up_at(self, serving: Connection) -> float:
        """On a provider that does not read, or that stays open once its input has ended."""
        since = serving.unread_since()
        if since < math.inf or not self.buffer.input_ended:
            return since + limits.GIVE_UP * self.timeout
        since = max(self.deadlines.last_progress, serving.read_at, self._plays_until)
        owes = self.overdue(self.deadlines.of_utterances(serving), math.inf)
        may_owe = owes or self.owed.has_interim_words or serving.is_batch
        return since + (limits.GIVE_UP if may_owe else limits.LAST_WORDS) * self.timeout

    def ask(self, serving: Connection, overdue: list[Utterance], moment: float) -> float:
        """One for each delay, the longest unasked first."""
        health, itself = self._health, serving.provider
        is_paced, is_stalled = self.deadlines.is_paced(serving), moment >= self._stalls_at(serving)
        delay, until = self.deadlines.delay(serving), overdue[-1].closed if overdue else ROUNDING
        if not self.asked_until:
            self._ask_next_at = 0.0
            self._ask_again_at.clear()
        order = sorted(health.providers, key=health.available, reverse=True)
        order.sort(key=lambda provider: (provider is itself) != is_paced)
        may_be_coughs = not is_stalled and self.owed.may_be_coughs(overdue[-1])
        candidates = [
            provider
            for provider in order
            if until > self.asked_until.get(id(provider), 0.0)
            and provider not in (rival.provider for rival in self.rivals)
            and (provider is itself or not (may_be_coughs and batch.may_make_up_words(provider)))
        ]
        for provider in sorted(candidates, key=lambda p: self._ask_again_at.get(id(p), 0.0)):
            if (
                ask_at := max(self._ask_again_at.get(id(provider), 0.0), self._ask_next_at)
            ) > moment:
                return ask_at
            is_first = not self.asked_until
            self.asked_until[id(provider)], self._ask_again_at[id(provider)] = until, moment
            if provider is not itself or self.may_ask_itself(serving, overdue):
                self._ask_next_at = moment + (BACKUP_DELAY if is_paced else delay)
                is_live = is_stalled or self.buffer.input_ended
                if rival := self._open(provider, is_live=is_live):
                    self.rivals.append(rival)
            elif is_paced and is_first and not self.deadlines.has_just_lost:
                # Other calls may have spent the budget. If this one's noise has, wait a timeout.
                wait = self.timeout - delay if self._was_false_alarm else BACKUP_DELAY
                self._ask_next_at = moment + wait
        retries = (when for when in self._ask_again_at.values() if when > moment)
        return min(retries, default=math.inf)

    # Who serves

    def replace_serving(self) -> None:
        """With one that is available, or else any that is untried."""
        providers, available = self._health.providers, self._health.available
        self.dismiss_rivals()
        while self.serving is None:
            untried = (p for p in providers if self._failures[id(p)] < providers.count(p))
            if (provider := next(filter(available, providers), next(untried, None))) is None:
                return
            if connection := self._open(provider, is_live=True):
                self.serve(connection)

    def serve(self, connection: Connection) -> None:
        super().serve(connection)
        if upstream_is_at_least("1.8.10"):
            connection.stream._on_provider_progress = self.outer._mark_provider_progress
        if upstream_is_at_least("1.9.0") and connection.is_live:
            self.outer._main_stream = connection.stream  # type: ignore[attr-defined, unused-ignore]

    def _connect(self, provider: STT[Any], *, may_retry: bool) -> Connection:
        outer, adapter = self.outer, self.outer._fallback_adapter
        options = dataclasses.replace(
            outer._conn_options,
            max_retry=adapter._max_retry_per_stt if may_retry else 0,
            timeout=adapter._attempt_timeout,
            retry_interval=adapter._retry_interval,
        )
        stream = provider.stream(language=outer._language, conn_options=options)
        batch.report_empty_answers(stream)
        return self.read(provider, stream)

    def _open(self, provider: STT[Any], *, is_live: bool) -> Connection | None:
        try:
            connection = self._connect(provider, may_retry=is_live)
        except Exception as error:
            self._note_failure(provider, error, is_proof=self.serving is None)
            return None
        if is_live:
            self._replay_on_retry(connection)
            self.go_live(connection)
        return connection

    def _replay_on_retry(self, connection: Connection) -> None:
        """When the plugin reconnects, what its last socket had read is gone with it."""
        stream, run, is_retry = connection.stream, connection.stream._run, False

        async def attempt(*args: Any, **kwargs: Any) -> None:
            nonlocal is_retry
            if is_retry:
                while not stream._event_ch.empty():  # the last socket's transcripts count first
                    await asyncio.sleep(0)
                await asyncio.sleep(0)
                if connection in self.live and self.can_replay(connection, []):
                    stream._resampler = None
                    self.go_live(connection)
                    self.owed.replayed_until = self.buffer.end
            is_retry = True
            await run(*args, **kwargs)

        if not isinstance(stream, FallbackRecognizeStream):  # which replays by itself
            vars(stream)["_run"] = attempt
            stream._task.add_done_callback(lambda _: vars(stream).pop("_run"))

    # What the providers say

    def pass_on(self, source: Connection, event: SpeechEvent) -> None:
        if not isinstance(event, batch.EmptyAnswer) or batch.wants_empty_answers.get(self.outer):
            self.outer._fallback_adapter._active_instance = source.provider
            self.outer._event_ch.send_nowait(event)

    def on_event(self, source: Connection, event: SpeechEvent) -> None:
        if source is self.serving or source in self.rivals:
            super().on_event(source, event)
        elif event.type == SpeechEventType.FINAL_TRANSCRIPT and text_of(event):  # a probe's
            if not self._health.closed:
                self._health.announce(source.provider, True)
            source.reader.cancel()

    def on_win(self, winner: Connection, late: Connection) -> None:
        health, has_stalled = self._health, now() >= self._stalls_at(late)
        super().on_win(winner, late)
        self.dismiss(late)
        losers = {id(c.provider): c.provider for c in (late, *self.rivals)}
        losers.pop(id(winner.provider), None)
        if winner.provider is not late.provider:
            health.count_race(winner.provider, list(losers.values()))
            for loser in losers.values():
                health.reporter(loser, probe=False).lost()
            if has_stalled:
                health.reporter(late.provider, probe=False).failed()
        self.deadlines.has_just_lost = health.available(late.provider)
        self.dismiss_rivals()

    def on_final(self, source: Connection, text: str, place: Span | None) -> None:
        if losers := [r.provider for r in self.rivals if r.provider is not source.provider]:
            self._health.count_race(source.provider, losers)
        if self.asked_until or not source.is_live:
            self._was_false_alarm = source.is_live
        if text:
            self._failures.clear()
            self._health.reporter(source.provider, probe=False).won()
            self._health.announce(source.provider, True)
        super().on_final(source, text, place)

    def on_end(self, source: Connection, error: Exception | None) -> None:
        if error is None and not source.stream._input_ch.closed:
            error = _EndedEarly("its stream ended before the audio did")
        if source is self.serving and source.is_live and error is None:
            self._is_finished = True
            self.alarm.ring()
        elif source is self.serving or source in self.rivals:
            if source is self.serving and source.read_at - source.opened_at > self.timeout:
                self._failures.clear()  # in so long a time, the others may have recovered
            if error:
                self._note_failure(source.provider, error, is_proof=source is self.serving)
            super().on_end(source, error)

    def _note_failure(self, provider: STT[Any], error: Exception, *, is_proof: bool) -> None:
        """A rival's is no proof: a limit on concurrency may have refused it."""
        if self.serving and not is_proof:
            self._ask_next_at = 0.0
            if provider is not self.serving.provider:
                self.asked_until[id(provider)] = 0.0
                self._ask_again_at[id(provider)] = now() + limits.ASK_AGAIN
            return
        message = "%s failed, switching to next STT"
        upstream_logger.warning(message, provider.label, exc_info=error, extra={"streamed": True})
        self._error = error
        self._failures[id(provider)] += 1
        self._health.reporter(provider, probe=False).failed()

    # Probes

    def _review_probes(self, serving: STT[Any]) -> None:
        """As on stock, only those listed before the serving provider. None gets two streams."""
        providers, asked = self._health.providers, [rival.provider for rival in self.rivals]
        for provider in providers:
            if provider in providers[: providers.index(serving)] and provider not in asked:
                work = partial(self._probe, provider)
                if task := self._health.probe(provider, "recovering_stream_task", work):
                    self._probes[id(provider)] = task
            elif task := self._probes.pop(id(provider), None):
                task.cancel()

    async def _probe(self, provider: STT[Any]) -> None:
        """Let it listen to the call until it transcribes the caller."""
        pause = limits.FIRST_REDIAL
        while not self._health.available(provider):
            with contextlib.suppress(Exception):  # it is still down
                self.live.append(probe := self._connect(provider, may_retry=False))
                probe.start_over(live_from=self.buffer.end)
                try:
                    await wait_until([probe.reader], now() + limits.PROBE_LIFE)
                finally:
                    self.dismiss(probe)
            if not self._health.available(provider):
                await asyncio.sleep(pause)
                pause = min(2 * pause, limits.LAST_REDIAL)
