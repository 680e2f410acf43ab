"""Lets a provider that is down listen to the call, to find out whether it has recovered."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from typing import Any

from livekit.agents.stt import STT, SpeechEvent, SpeechEventType

from ...aio.waiting import Task, now, wait_until
from ...providers.health import Health
from . import limits
from .feed import Feed
from .provider_stream import ProviderStream
from .repeats import text_of


class Probes:
    def __init__(self, health: Health, feed: Feed) -> None:
        self._health, self._feed = health, feed
        self._tasks: dict[int, Task] = {}

    def review(self, serving: STT[Any], asked: list[STT[Any]]) -> None:
        """As on stock, only those listed before the serving provider. None gets two streams."""
        providers = self._health.providers
        ahead = providers[: providers.index(serving)]
        for provider in providers:
            if provider in ahead and provider not in asked:
                work = partial(self._redial, provider)
                if task := self._health.probe(provider, "recovering_stream_task", work):
                    self._tasks[id(provider)] = self._feed.keep(task)
            elif task := self._tasks.pop(id(provider), None):
                task.cancel()

    async def _redial(self, provider: STT[Any]) -> None:
        pause = limits.FIRST_REDIAL
        while not self._health.available(provider):
            with contextlib.suppress(Exception):  # it is still down
                await self._listen(provider)
            if not self._health.available(provider):
                await asyncio.sleep(pause)
                pause = min(2 * pause, limits.LAST_REDIAL)

    async def _listen(self, provider: STT[Any]) -> None:
        reporter = self._health.reporter(provider, probe=True)

        def on_event(stream: ProviderStream, event: SpeechEvent) -> None:
            if event.type == SpeechEventType.FINAL_TRANSCRIPT and text_of(event):
                reporter.served()
                stream.reader.cancel()

        stream = self._feed.open(provider, on_event, lambda *_: None, is_probe=True)
        try:
            await wait_until([stream.reader], now() + limits.PROBE_LIFE)
        finally:
            self._feed.dismiss(stream)
