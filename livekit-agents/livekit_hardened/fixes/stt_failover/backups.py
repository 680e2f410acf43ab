"""Asks other providers about the audio that the serving one is late with."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from livekit.agents.stt import STT

from ...providers.health import Health
from ...providers.repeatable import may_ask_twice
from . import limits
from .batch import may_make_up_words
from .feed import Feed
from .output_due import OutputDue
from .provider_stream import ProviderStream
from .untranscribed import Utterance


class _Asked(NamedTuple):
    again_at: float = 0.0
    until: float = 0.0
    """It has had its say on the audio before this position."""


class Backups:
    def __init__(
        self,
        health: Health,
        due: OutputDue,
        feed: Feed,
        open_stream: Callable[[STT[Any]], ProviderStream | None],
    ) -> None:
        self.streams: list[ProviderStream] = []
        self._health, self._due, self._feed, self._open = health, due, feed, open_stream
        self._asked: dict[int, _Asked] = {}  # by id, since the serving provider was last on time
        self._ask_next_at = 0.0

    @property
    def providers(self) -> list[STT[Any]]:
        return [stream.provider for stream in self.streams]

    def review(self, serving: ProviderStream, now: float) -> list[float]:
        """Ask, feed and drop backups. Returns the loop times at which more may be due."""
        due = self._due
        overdue, is_stalled = due.overdue(serving, now), now >= due.stalls_at(serving)
        if not ((overdue or is_stalled) and due.can_replay_after(serving, overdue)):
            self.dismiss_all()
            return []
        for stream in [s for s in self.streams if now >= self._ends_at(s, overdue)]:
            if stream.unread_since() < math.inf:
                self._asked[id(stream.provider)] = _Asked(again_at=now)
            self.dismiss(stream)
        while (ask_at := self._ask_next(serving, overdue, is_stalled, now)) <= now:
            pass
        for stream in self.streams:
            if is_stalled:
                self._feed.go_live(stream)
            else:
                self.send(stream, serving, overdue)
        return [ask_at, *(self._ends_at(stream, overdue) for stream in self.streams)]

    def send(self, to: ProviderStream, serving: ProviderStream, overdue: list[Utterance]) -> None:
        self._feed.send_overdue(to, self._worth_asking_until(to.provider, serving, overdue))

    def note_failure(self, provider: STT[Any]) -> None:
        again_at = asyncio.get_running_loop().time() + limits.ASK_AGAIN
        self._asked[id(provider)], self._ask_next_at = _Asked(again_at), 0.0

    def dismiss(self, stream: ProviderStream) -> None:
        self.streams.remove(stream)
        self._feed.dismiss(stream)

    def dismiss_all(self, but: ProviderStream | None = None) -> None:
        while self.streams:
            if (stream := self.streams.pop()) is not but:
                self._feed.dismiss(stream)
        self._asked.clear()
        self._ask_next_at = 0.0

    def _ends_at(self, stream: ProviderStream, overdue: list[Utterance]) -> float:
        """When it has read nothing, or found nothing, for long enough."""
        patience = limits.SECOND_OPINION * self._due.timeout if overdue else math.inf
        return min(stream.unread_since() + self._due.timeout, stream.opened_at + patience)

    def _ask_next(
        self, serving: ProviderStream, overdue: list[Utterance], is_stalled: bool, now: float
    ) -> float:
        """One for each delay, the longest unasked first. Returns when that was, or will be."""
        health, candidates = self._health, []
        others = [provider for provider in health.providers if provider is not serving.provider]
        itself = [serving.provider] * may_ask_twice(serving.provider)  # on a new connection
        for provider in (*sorted(others, key=health.available, reverse=True), *itself):
            asked = self._asked.get(id(provider), _Asked())
            until = self._worth_asking_until(provider, serving, overdue)
            has_news = until > asked.until or (is_stalled and not asked.until)
            if has_news and provider not in self.providers:
                candidates.append((asked.again_at, until, provider))
        if not candidates:
            return math.inf
        again_at, until, provider = min(candidates, key=lambda candidate: candidate[0])
        if (ask_at := max(again_at, self._ask_next_at)) <= now:
            self._asked[id(provider)] = _Asked(now, until or self._due.buffer.end)
            self._ask_next_at = now + self._due.delay
            if stream := self._open(provider):
                self.streams.append(stream)
        return ask_at

    def _worth_asking_until(
        self, provider: STT[Any], serving: ProviderStream, overdue: list[Utterance]
    ) -> float:
        is_doubted = may_make_up_words(provider) and provider is not serving.provider
        if not overdue or (is_doubted and self._due.may_be_coughs(overdue)):
            return 0.0
        return overdue[-1].closed
