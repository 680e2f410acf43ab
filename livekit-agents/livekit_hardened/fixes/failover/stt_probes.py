"""Lets the providers that are down listen to a call, to find out whether they have recovered."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from livekit.agents import APITimeoutError
from livekit.agents.stt import STT, SpeechEventType

from ...call.tasks import Task
from ...providers.background import end_tasks, spawn
from ...providers.health import Health
from ...providers.limits import FAILED_CLOSE_WAIT
from . import stt_limits as limits
from .stt_leg import Leg
from .stt_repeats import text_of


class Probes:
    def __init__(self, health: Health, timeout: float, dial: Callable[[STT[Any]], Leg]) -> None:
        self.listening: dict[int, Leg] = {}
        """By the provider's id. Each is to be sent the live audio."""
        self._health, self._timeout, self._dial = health, timeout, dial
        self._redialling: dict[int, Task] = {}
        self._tasks: dict[Task, str] = {}
        self._words_heard = asyncio.Event()

    def probe_all_but(self, serving: STT[Any]) -> None:
        self.listening.pop(id(serving), None)  # that probe has had its say
        if task := self._redialling.pop(id(serving), None):
            task.cancel()
        for provider in self._health.unavailable():
            task = self._redialling.get(id(provider))
            if provider is not serving and (task is None or task.done()):
                name = f"probes of {provider.label}"
                task = self._redialling[id(provider)] = spawn(self._redial(provider), name)
                self._tasks[task] = name
                task.add_done_callback(self._tasks.pop)

    def has_held_up(self, provider: STT[Any]) -> bool:
        leg, since = self.listening.get(id(provider)), self._now() - self._timeout
        return leg is not None and leg.opened_at < since < leg.stalled_since()

    def note_words(self) -> None:
        """The serving provider has transcribed something, so a working probe will too."""
        self._words_heard.set()
        self._words_heard.clear()

    def cancel(self) -> dict[Task, str]:
        for task in self._tasks:
            task.cancel()
        return dict(self._tasks)

    def _now(self) -> float:
        return asyncio.get_running_loop().time()

    async def _redial(self, provider: STT[Any]) -> None:
        pause = limits.FIRST_REDIAL
        while not (self._health.closed or self._health.available(provider)):
            field = "recovering_stream_task"
            if probe := self._health.probe(provider, field, lambda: self._listen(provider)):
                try:
                    await self._await_verdict(probe)
                finally:
                    probe.cancel()
                    await end_tasks({probe: f"probe of {provider.label}"})
            if not self._health.available(provider):
                await asyncio.sleep(pause)
                pause = min(2 * pause, limits.LAST_REDIAL)

    async def _await_verdict(self, probe: Task) -> None:
        """Until the probe ends, has missed words that the serving provider heard, or is old."""
        heard = spawn(self._words_heard.wait(), "wait for words")
        try:
            await asyncio.wait(
                [probe, heard], timeout=limits.PROBE_LIFE, return_when=asyncio.FIRST_COMPLETED
            )
            if heard.done():
                await asyncio.wait([probe], timeout=self._timeout)
        finally:
            heard.cancel()

    async def _listen(self, provider: STT[Any]) -> None:
        with self._health.evidence(provider, probe=True) as served:
            leg = self._dial(provider)
            await leg.stream.__aenter__()
            self.listening[id(provider)] = leg
            reading = spawn(_first_words(leg, served), f"probe of {provider.label}")
            try:
                await self._while_it_reads(leg, reading)
            finally:
                self.listening.pop(id(provider), None)
                reading.cancel()
                closing = leg.close_in_background(self._health.background)
                await asyncio.wait([closing], timeout=FAILED_CLOSE_WAIT)

    async def _while_it_reads(self, leg: Leg, reading: Task) -> None:
        while not reading.done():
            now = self._now()
            left = min(leg.stalled_since(), now) + self._timeout - now
            if left < 1e-6:
                raise APITimeoutError(f"{leg.provider.label} does not read its audio")
            await asyncio.wait([reading], timeout=min(left, limits.PROBE_LIFE))
        reading.result()


async def _first_words(leg: Leg, served: Callable[[], None]) -> None:
    async for event in leg.stream:
        if event.type == SpeechEventType.FINAL_TRANSCRIPT and text_of(event):
            served()
            return
