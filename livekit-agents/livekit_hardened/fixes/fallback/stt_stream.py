"""A stream of the STT adapter: serves from one provider, and probes those that are down."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from typing import Any, NamedTuple

from livekit.agents import APIConnectionError, APIError
from livekit.agents.log import logger as upstream_logger
from livekit.agents.stt import SpeechEvent, SpeechEventType

from . import limits
from .chores import Task, end_tasks, spawn
from .health import Health
from .silence import Attempt
from .stt_replay import Replay, send


class _Probe(NamedTuple):
    stream: Any
    attempt: Attempt
    since: float


def _has_words(event: SpeechEvent) -> bool:
    final = event.type == SpeechEventType.FINAL_TRANSCRIPT
    return final and bool(event.alternatives and event.alternatives[0].text)


class Failover:
    def __init__(self, outer: Any, health: Health) -> None:
        self._outer, self._adapter, self._health = outer, outer._fallback_adapter, health
        # Kept on the stream, since upstream may run it again after every provider has failed.
        self._replay: Replay = vars(outer).setdefault("_hardened_replay", Replay())
        self._loop = asyncio.get_running_loop()
        self._redialling: dict[int, Task] = {}
        self._tasks: list[Task] = []
        self._listening: dict[int, _Probe] = {}
        self._words_heard = asyncio.Event()

    async def run(self) -> None:
        self._tasks.append(spawn(self._pump(), "input of the STT fallback adapter"))
        failed: set[int] = set()
        try:
            while (provider := self._choose(failed)) is not None:
                self._probe_all_but(provider)
                try:
                    await self._serve(provider)
                    return
                except Exception as error:
                    upstream_logger.warning(
                        "%s failed, switching to next STT: %s",
                        provider.label,
                        error,
                        exc_info=not isinstance(error, (APIError, asyncio.TimeoutError)),
                        extra={"streamed": True},
                    )
                    failed.add(id(provider))
                    self._health.announce(provider, False)
        finally:
            for task in (tasks := [*self._tasks, *self._redialling.values()]):
                task.cancel()
            await end_tasks(tasks)
        labels = [provider.label for provider in self._health.providers]
        raise APIConnectionError(f"all STTs failed ({labels})")

    def _choose(self, failed: set[int]) -> Any:
        """An available provider; else one not yet tried; else one whose probe has held up."""
        held_since = self._loop.time() - self._adapter._attempt_timeout
        steady = [key for key, probe in self._listening.items() if probe.since < held_since]
        for suits in (
            self._health.available,
            lambda provider: id(provider) not in failed,
            lambda provider: id(provider) in steady,
        ):
            for provider in filter(suits, self._health.providers):
                return provider
        return None

    async def _pump(self) -> None:
        channel = self._outer._input_ch
        while not channel.empty():
            self._feed(channel.recv_nowait())
        channel.send_nowait = self._feed  # straight through: waking this task costs more per frame
        try:
            await anext(channel, None)  # so this returns only when the input ends
        finally:
            del channel.send_nowait
        self._replay.end()

    def _feed(self, item: Any) -> None:
        self._replay.push(item)
        for probe in self._listening.values():
            send(probe.stream, probe.attempt, item)

    def _open(self, provider: Any, *, probe: bool) -> tuple[Any, Attempt]:
        attempt = Attempt(self._adapter._attempt_timeout, self._health.chores, probe)
        options = dataclasses.replace(
            self._outer._conn_options,
            max_retry=0 if probe else self._adapter._max_retry_per_stt,
            timeout=attempt.timeout,
            retry_interval=self._adapter._retry_interval,
        )
        with attempt.opening():
            return provider.stream(language=self._outer._language, conn_options=options), attempt

    async def _serve(self, provider: Any) -> None:
        outer = self._outer
        with self._health.evidence(provider, probe=False, lasting=True) as served:
            stream, attempt = self._open(provider, probe=False)
            stream._on_provider_progress = getattr(outer, "_mark_provider_progress", None)
            elapsed = outer.start_time_offset + time.time() - outer._start_time
            stream.start_time_offset = max(0.0, elapsed - self._replay.seconds)
            async with stream:
                try:
                    self._replay.attach(stream, attempt)
                    async for event in stream:
                        attempt.note()
                        self._adapter._active_instance = provider
                        self._replay.note(event)
                        if _has_words(event):
                            served()
                            self._words_heard.set()
                            self._words_heard.clear()
                        outer._event_ch.send_nowait(event)
                finally:
                    self._replay.detach()

    def _probe_all_but(self, serving: Any) -> None:
        self._listening.pop(id(serving), None)  # that probe has had its say
        if task := self._redialling.pop(id(serving), None):
            self._tasks = [task, *(other for other in self._tasks if not other.done())]
            task.cancel()
        for provider in self._health.unavailable():
            task = self._redialling.get(id(provider))
            if provider is not serving and (task is None or task.done()):
                name = f"probes of {provider.label}"
                self._redialling[id(provider)] = spawn(self._redial(provider), name)

    async def _redial(self, provider: Any) -> None:
        pause = limits.FIRST_REDIAL
        while not (self._health.closed or self._health.available(provider)):
            slot = "recovering_stream_task"
            if probe := self._health.probe(provider, slot, lambda: self._listen(provider)):
                try:
                    await self._await_verdict(probe)
                finally:
                    probe.cancel()
                    await end_tasks([probe])
            if not self._health.available(provider):
                await asyncio.sleep(pause)
                pause = min(2 * pause, limits.LAST_REDIAL)

    async def _await_verdict(self, probe: Task) -> None:
        """Until the probe ends, has missed words that the serving provider heard, or is old."""
        heard = spawn(self._words_heard.wait(), "wait for words")
        try:
            await asyncio.wait(
                [probe, heard], timeout=limits.STT_PROBE_LIFE, return_when=asyncio.FIRST_COMPLETED
            )
            if heard.done():
                await asyncio.wait([probe], timeout=self._adapter._attempt_timeout)
        finally:
            heard.cancel()

    async def _listen(self, provider: Any) -> None:
        with self._health.evidence(provider, probe=True) as served:
            stream, attempt = self._open(provider, probe=True)
            async with stream:
                self._listening[id(provider)] = _Probe(stream, attempt, self._loop.time())
                try:
                    async for event in stream:
                        attempt.note()
                        if _has_words(event):
                            served()
                            return
                finally:
                    self._listening.pop(id(provider), None)
