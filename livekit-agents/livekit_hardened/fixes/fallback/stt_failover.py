"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from livekit.agents import stt
from livekit.agents.stt import fallback_adapter as upstream
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper

from ...patching import Original, Patch, wrap_outermost
from . import silence
from .health import close_adapter, tracker
from .silence import Attempt
from .stt_stream import Failover

_health = tracker("stt", upstream.AvailabilityChangedEvent)


def _run(self: Any) -> Any:
    return Failover(self, _health(self._fallback_adapter)).run()


def _reading_is_owed(stream: Any, attempt: Attempt) -> Callable[[], bool]:
    """A quiet caller gets no transcripts, so a stream is silent only if it stops reading audio,
    or does not finish once its input has ended.
    """
    channel = stream._input_ch

    def owed() -> bool:
        before, attempt.backlog = attempt.backlog, channel.qsize()
        return attempt.backlog >= before and bool(attempt.backlog or channel.closed)

    return owed


async def _try_recognize(
    original: Original, self: Any, *, stt: Any, recovering: bool = False, **request: Any
) -> Any:
    health = _health(self)
    with (
        health.evidence(stt, probe=recovering) as served,
        Attempt(self._attempt_timeout, health.chores, recovering).opening(),
    ):
        event = await original(self, stt=stt, recovering=recovering, **request)
    served()
    return event


def _try_recovery(self: Any, *, stt: Any, **request: Any) -> None:
    probe = partial(self._try_recognize, stt=stt, recovering=True, **request)
    _health(self).probe(stt, "recovering_recognize_task", probe)


async def _recognize_and_probe(original: Original, self: Any, buffer: Any, **request: Any) -> Any:
    """Upstream probes only the providers ahead of the one that served."""
    event = await original(self, buffer, **request)
    providers = _health(self).providers
    ahead = next((i for i, p in enumerate(providers) if _health(self).available(p)), len(providers))
    for provider in providers[ahead:]:
        self._try_recovery(stt=provider, buffer=buffer, **request)
    return event


def _recognize(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if silence.current.get() and not isinstance(self, (stt.StreamAdapter, stt.FallbackAdapter)):
        wrap_outermost(type(self), "_recognize_impl", _watched_recognize)
    return original(self, *args, **kwargs)


def _watched_recognize(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if (attempt := silence.current.get()) is None:
        return original(self, *args, **kwargs)

    async def request() -> Any:
        silence.current.set(None)
        return await original(self, *args, **kwargs)

    # Its own count: under a stream adapter, the stream's events say nothing of this request.
    return Attempt(attempt.timeout, attempt.chores, attempt.probe).watch(request(), self.label)


def plan(patch: Patch) -> None:
    adapter, stream = upstream.FallbackAdapter, upstream.FallbackRecognizeStream
    patch.require(adapter, "_stt_instances", "_status", "_attempt_timeout")
    patch.require(adapter, "_max_retry_per_stt", "_retry_interval")
    patch.require(stream, "_fallback_adapter", "_language", "_start_time", "_input_ch", "_event_ch")
    patch.replace(stream, "_run", _run)
    patch.wrap(adapter, "_try_recognize")(_try_recognize)
    patch.replace(adapter, "_try_recovery", _try_recovery)
    patch.wrap(adapter, "_recognize_impl")(_recognize_and_probe)
    patch.wrap(adapter, "aclose")(partial(close_adapter, _health))
    patch.wrap(stt.STT, "recognize")(_recognize)
    relays = (stream, StreamAdapterWrapper)
    silence.watch_streams(patch, stt.RecognizeStream, "_stt", relays, _reading_is_owed, poll=False)
