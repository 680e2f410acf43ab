"""A stream of the STT adapter: serves from one provider, and probes those that are down."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from livekit.agents import APIConnectionError, APIError
from livekit.agents.log import logger as upstream_logger
from livekit.agents.stt import STT, RecognizeStream, SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackAdapter, FallbackRecognizeStream
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper
from livekit.agents.utils import aio

from ...call.tasks import Task
from ...patching import Patch, attached
from ...providers import limits
from ...providers.chores import end_tasks, spawn
from ...providers.health import Adapters, Health
from ...providers.silence import Attempt, watch_streams
from ...seams import upstream_is_at_least
from .stt_replay import Replay, send

# Kept on the stream, since upstream may run it again after every provider has failed.
_replay_of = attached("replay", lambda _: Replay())


class _Probe(NamedTuple):
    stream: RecognizeStream
    attempt: Attempt
    since: float


def _has_words(event: SpeechEvent) -> bool:
    final = event.type == SpeechEventType.FINAL_TRANSCRIPT
    return final and bool(event.alternatives and event.alternatives[0].text)


class Failover:
    def __init__(self, outer: FallbackRecognizeStream, health: Health) -> None:
        self._outer, self._adapter, self._health = outer, outer._fallback_adapter, health
        self._replay = _replay_of(outer)
        self._loop = asyncio.get_running_loop()
        self._redialling: dict[int, Task] = {}
        self._tasks: dict[Task, str] = {}
        self._serving: RecognizeStream | None = None
        self._listening: dict[int, _Probe] = {}
        self._words_heard = asyncio.Event()

    async def run(self) -> None:
        self._spawn(self._pump(), "input of the STT fallback adapter")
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
            for task in self._tasks:
                task.cancel()
            await end_tasks(self._tasks)
        labels = [provider.label for provider in self._health.providers]
        raise APIConnectionError(f"all STTs failed ({labels})")

    def _spawn(self, work: Coroutine[Any, Any, None], name: str) -> Task:
        task = spawn(work, name)
        self._tasks[task] = name
        task.add_done_callback(self._tasks.pop)
        return task

    def _choose(self, failed: set[int]) -> STT[Any] | None:
        """An available provider; else one not yet tried; else one whose probe has held up."""
        held_since = self._loop.time() - self._adapter._attempt_timeout
        steady = [key for key, probe in self._listening.items() if probe.since < held_since]
        providers: list[STT[Any]] = self._health.providers
        for suits in (
            self._health.available,
            lambda provider: id(provider) not in failed,
            lambda provider: id(provider) in steady,
        ):
            for provider in filter(suits, providers):
                return provider
        return None

    async def _pump(self) -> None:
        channel: Any = self._outer._input_ch
        # From 1.9.0 the channel starts the stream's timeline when its first frame is read.
        async for item in channel:
            if self._serving and not self._replay.seconds and upstream_is_at_least("1.9.0"):
                self._continue_timeline(self._serving)
            self._feed(item)
            if self._replay.seconds:
                break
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

    def _open(self, provider: STT[Any], *, probe: bool) -> tuple[RecognizeStream, Attempt]:
        attempt = Attempt(self._adapter._attempt_timeout, self._health.chores, probe)
        options = dataclasses.replace(
            self._outer._conn_options,
            max_retry=0 if probe else self._adapter._max_retry_per_stt,
            timeout=attempt.timeout,
            retry_interval=self._adapter._retry_interval,
        )
        with attempt.opening():
            return provider.stream(language=self._outer._language, conn_options=options), attempt

    async def _serve(self, provider: STT[Any]) -> None:
        outer = self._outer
        with self._health.evidence(provider, probe=False, lasting=True) as served:
            stream, attempt = self._open(provider, probe=False)
            self._serving = stream
            if upstream_is_at_least("1.8.10"):
                stream._on_provider_progress = outer._mark_provider_progress
            if upstream_is_at_least("1.9.0"):
                outer._main_stream = stream  # type: ignore[attr-defined, unused-ignore]
            self._continue_timeline(stream)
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

    def _continue_timeline(self, stream: RecognizeStream) -> None:
        """Make the provider's timestamps count from the start of the outer stream's."""
        outer = self._outer
        if upstream_is_at_least("1.9.0"):  # the provider's stream allows for replayed audio itself
            origin = outer._input_ch.input_started_at  # type: ignore[attr-defined, unused-ignore]
            if origin is not None:
                stream.start_time_offset = max(0.0, time.time() - origin)
        else:
            elapsed = outer.start_time_offset + time.time() - outer._start_time
            stream.start_time_offset = max(0.0, elapsed - self._replay.seconds)

    def _probe_all_but(self, serving: STT[Any]) -> None:
        self._listening.pop(id(serving), None)  # that probe has had its say
        if task := self._redialling.pop(id(serving), None):
            task.cancel()
        for provider in self._health.unavailable():
            task = self._redialling.get(id(provider))
            if provider is not serving and (task is None or task.done()):
                name = f"probes of {provider.label}"
                self._redialling[id(provider)] = self._spawn(self._redial(provider), name)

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
                [probe, heard], timeout=limits.STT_PROBE_LIFE, return_when=asyncio.FIRST_COMPLETED
            )
            if heard.done():
                await asyncio.wait([probe], timeout=self._adapter._attempt_timeout)
        finally:
            heard.cancel()

    async def _listen(self, provider: STT[Any]) -> None:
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


def _reading_is_owed(stream: RecognizeStream, attempt: Attempt) -> Callable[[], bool]:
    """A quiet caller gets no transcripts, so a stream is silent only if it stops reading audio,
    or does not finish once its input has ended.
    """
    channel = stream._input_ch

    def owed() -> bool:
        before, attempt.backlog = attempt.backlog, channel.qsize()
        return attempt.backlog >= before and bool(attempt.backlog or channel.closed)

    return owed


def plan(patch: Patch, adapters: Adapters) -> None:
    async def run(self: FallbackRecognizeStream) -> None:
        await Failover(self, adapters.health(self._fallback_adapter)).run()

    patch.replace(FallbackRecognizeStream, "_run", run)
    patch.knows_body(FallbackRecognizeStream, "_try_recovery")  # only `_run` called it
    relays = (FallbackRecognizeStream, StreamAdapterWrapper)
    watch_streams(patch, RecognizeStream, "_stt", relays, _reading_is_owed, poll=False)
    patch.require(FallbackAdapter, "_attempt_timeout", "_max_retry_per_stt", "_retry_interval")
    patch.require(FallbackRecognizeStream, "_fallback_adapter", "_language", "_conn_options")
    patch.require(RecognizeStream, "_start_time", "_input_ch", "_event_ch", "start_time_offset")
    patch.require(aio.Chan, "_queue")
    patch.uses(aio.Chan, "send_nowait", "_queue")
    patch.uses(RecognizeStream, "push_frame", "send_nowait")
    if upstream_is_at_least("1.6.10"):
        patch.require(FallbackAdapter, "_active_instance")
    if upstream_is_at_least("1.8.10"):
        patch.require(RecognizeStream, "_on_provider_progress", "_mark_provider_progress")
    if upstream_is_at_least("1.9.0"):
        patch.require(FallbackRecognizeStream, "_main_stream")
        patch.require(RecognizeStream._InputChan, "input_started_at")  # type: ignore[attr-defined, unused-ignore]
