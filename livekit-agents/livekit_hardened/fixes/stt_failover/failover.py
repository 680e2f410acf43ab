"""One provider serves the stream. While its transcript is late, backups are asked as well.

A backup that finds new words stands in, only for the audio that it was asked about. The call then
goes on with a new connection to the first available provider: the same one, unless it is marked
down. That takes proof: an error, a third loss in a row, or a loss while it was reading nothing.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from typing import Any

from livekit.agents import APIConnectionError, APITimeoutError
from livekit.agents.log import logger as upstream_logger
from livekit.agents.stt import STT, SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream

from ...aio.waiting import Alarm
from ...patching import upstream_is_at_least
from ...providers.health import Health
from ...runtime.logs import guard
from .backups import Backups
from .batch import EmptyAnswer, is_batch, wants_empty_answers
from .feed import Feed
from .limits import FINAL_TAKES, LOOP_BLOCKED
from .output_due import OutputDue
from .probes import Probes
from .provider_stream import ProviderStream
from .repeats import Repeats, text_of
from .replay_buffer import ROUNDING, Span

_FINAL = SpeechEventType.FINAL_TRANSCRIPT


class _EndedEarly(APIConnectionError):
    """A provider's stream has ended without an error, while its input was open."""


def _has_new_words(backup: ProviderStream, event: SpeechEvent) -> bool:
    """What comes before them is held, and passed on if it finds any."""
    has_words = event.type == _FINAL and bool(text_of(event))
    if has_words and not backup.repeats.might_explain(event):
        return True
    if has_words or event.type in (SpeechEventType.START_OF_SPEECH, SpeechEventType.END_OF_SPEECH):
        backup.held.append(event)
    return False


class Failover:
    def __init__(self, outer: FallbackRecognizeStream, health: Health, due: OutputDue) -> None:
        self._outer, self._health, self._due = outer, health, due
        self._loop, self._alarm = asyncio.get_running_loop(), Alarm()
        self._feed = Feed(outer, due, health.background, self._alarm.ring)
        self._backups = Backups(health, due, self._feed, self._open)
        self._probes = Probes(health, self._feed)
        self._serving: ProviderStream | None = None
        self._failures = Counter[int]()  # by id, since a provider last worked
        self._error: Exception | None = None
        self._is_finished = False

    async def run(self) -> None:
        try:
            self._replace_serving()
            while self._serving and not self._is_finished:
                next_review = self._loop.time() + self._due.timeout
                with guard("judging an STT"):
                    next_review = self._review(self._serving)
                if await self._alarm.sleep_until(next_review) > LOOP_BLOCKED:
                    await asyncio.sleep(LOOP_BLOCKED)
        finally:
            self._backups.dismiss_all()
            await self._feed.aclose(self._serving)
        if not (self._is_finished or isinstance(self._error, _EndedEarly)):
            labels = [provider.label for provider in self._health.providers]
            raise APIConnectionError(f"all STTs failed ({labels})")

    def _review(self, serving: ProviderStream) -> float:
        """Do what is due, and return the loop time at which to look again."""
        due, now = self._due, self._loop.time() + 1e-6  # a timer may fire that much early
        if not serving.is_live:
            return self._review_stand_in(serving, now)
        if now >= (gives_up_at := due.gives_up_at(serving)):
            if due.has_interim_words or serving.unread_since() < math.inf:
                self._on_end(serving, APITimeoutError("it was silent for too long"))
            else:
                self._is_finished = True
            return now
        times = [gives_up_at, due.stalls_at(serving), *due.deadlines(serving).values()]
        times += self._backups.review(serving, now)
        self._probes.review(serving.provider, self._backups.providers)
        # At least once a timeout, since a stall can begin with any frame, unannounced.
        return min([now + due.timeout, *(when for when in times if when > now)])

    def _review_stand_in(self, stream: ProviderStream, now: float) -> float:
        """Some streams stay open after their last transcript."""
        due = self._due
        has_finished = due.speech.has_answered(stream.sent_until)
        patience = min(due.delay, FINAL_TAKES) if has_finished else FINAL_TAKES
        done_at = due.last_progress + (due.timeout if is_batch(stream.provider) else patience)
        if now < done_at:
            return done_at
        self._hand_back(stream, has_finished=has_finished)
        return now

    # Who serves

    def _replace_serving(self) -> None:
        """With a backup that is being asked; else one that is available; else any untried."""
        providers, available = self._health.providers, self._health.available
        while self._serving is None:
            untried = (p for p in providers if self._failures[id(p)] < providers.count(p))
            provider = next(filter(available, providers), next(untried, None))
            if self._backups.streams:
                self._promote(self._backups.streams[0])
            elif provider is None:
                return
            elif stream := self._open(provider):
                self._promote(stream)

    def _open(self, provider: STT[Any]) -> ProviderStream | None:
        try:
            stream = self._feed.open(provider, self._on_event, self._on_end)
        except Exception as error:
            self._note_failure(provider, error)
            return None
        stream.on_reconnect(lambda: self._resend(stream))
        return stream

    def _promote(self, stream: ProviderStream, *, stands_in: bool = False) -> None:
        if self._serving:
            self._feed.dismiss(self._serving)
        self._serving, outer = stream, self._outer
        self._backups.dismiss_all(but=stream)
        if upstream_is_at_least("1.8.10"):
            stream.stream._on_provider_progress = outer._mark_provider_progress
        if upstream_is_at_least("1.9.0") and not stands_in:
            outer._main_stream = stream.stream  # type: ignore[attr-defined, unused-ignore]
        if stands_in:
            stream.end_input()
            self._due.follow(stream)
        else:
            self._feed.serve(stream)
        self._due.last_progress = self._loop.time()
        while stream.held:
            outer._event_ch.send_nowait(stream.held.popleft())
        self._alarm.ring()

    def _hand_back(self, stand_in: ProviderStream, *, has_finished: bool) -> None:
        self._feed.dismiss(stand_in)
        self._serving = None
        if has_finished:
            with guard("leaving an STT"):
                self._due.speech.settle(stand_in.sent_until)
        self._replace_serving()

    def _resend(self, stream: ProviderStream) -> None:
        """The plugin is reconnecting, and what its last connection had read is gone with it."""
        with guard("replaying audio"):
            if stream is self._serving and not stream.is_live:
                self._hand_back(stream, has_finished=False)
            elif stream is self._serving and self._due.can_replay_after(stream):
                self._due.leave(stream)
                stream.rewind(lambda: self._feed.serve(stream))
            elif stream in self._backups.streams:
                stream.rewind(lambda: self._feed.stop(stream))
                self._alarm.ring()  # the review feeds it again

    # What the providers say

    def _on_event(self, stream: ProviderStream, event: SpeechEvent) -> None:
        fresh: SpeechEvent | None = event
        with guard("reading a transcript"):
            place = stream.place_of(event) if event.type == _FINAL else None
            stream.correct_times(event, self._outer)
            fresh = stream.repeats.remove(event)
            if not (fresh and (stream is self._serving or _has_new_words(stream, fresh))):
                return
            if fresh.type == _FINAL:
                self._on_final(stream, text_of(fresh), place)
            elif not stream.is_live:
                self._due.last_progress = self._loop.time()
            elif self._due.note_event(stream, fresh):
                self._alarm.ring()
        if isinstance(event, EmptyAnswer) and not wants_empty_answers.get(self._outer):
            return
        if stream is self._serving and fresh:
            self._outer._fallback_adapter._active_instance = stream.provider
            self._outer._event_ch.send_nowait(fresh)

    def _on_final(self, stream: ProviderStream, text: str, place: Span | None) -> None:
        health, winner, read = self._health, stream.provider, stream.read_until()
        racing = (self._serving, *self._backups.streams)
        if losers := [other.provider for other in racing if other and other is not stream]:
            health.count_race(winner, losers)
        if self._serving and stream is not self._serving:
            self._note_win(stream, self._serving, losers)
        elif stream.is_live:
            self._due.has_just_lost = False
        self._backups.dismiss_all()
        if text:
            stream.repeats = Repeats()
            self._failures.clear()
            health.reporter(winner, probe=False).won()
            health.announce(winner, True)
        self._due.note_final(text, place, read)
        if not stream.is_live:
            self._alarm.ring()

    def _note_win(self, stream: ProviderStream, late: ProviderStream, losers: list[Any]) -> None:
        health, due, winner = self._health, self._due, stream.provider
        upstream_logger.warning("%s was late, and %s answered", late.provider.label, winner.label)
        if winner is late.provider:  # on its new connection
            self._promote(stream)
            return
        for loser in losers:
            health.reporter(loser, probe=False).lost()
        if stream.is_live:  # since the other had stopped reading
            health.reporter(late.provider, probe=False).failed()
        due.has_just_lost = True  # so later utterances may be late already
        self._backups.send(stream, late, due.overdue(late, self._loop.time()))
        has_all = due.buffer.input_ended and stream.sent_until >= due.buffer.end - ROUNDING
        self._promote(stream, stands_in=not (stream.is_live or has_all))
        due.has_just_lost = health.available(late.provider)

    def _on_end(self, stream: ProviderStream, error: Exception | None) -> None:
        self._alarm.ring()
        if error is None and not stream.stream._input_ch.closed:
            error = _EndedEarly("its stream ended before the audio did")
        if stream is not self._serving:
            self._backups.dismiss(stream)
        elif error is None and not stream.is_live:
            self._hand_back(stream, has_finished=True)
        elif error is None:
            self._is_finished = True
        else:
            if stream.read_at - stream.opened_at > self._due.timeout:
                self._failures.clear()  # in so long a time, the others may have recovered
            self._feed.dismiss(stream)
            self._serving = None
        if error:
            self._note_failure(stream.provider, error)
            self._replace_serving()

    def _note_failure(self, provider: STT[Any], error: Exception) -> None:
        self._backups.note_failure(provider)
        if self._serving and provider is self._serving.provider:
            return  # only its second connection, which a limit on concurrency may have refused
        message = "%s failed, switching to next STT"
        upstream_logger.warning(message, provider.label, exc_info=error, extra={"streamed": True})
        self._error = error
        self._failures[id(provider)] += 1
        self._health.reporter(provider, probe=False).failed()
