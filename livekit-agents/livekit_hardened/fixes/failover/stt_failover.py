"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents import stt, utils
from livekit.agents.stt import fallback_adapter as upstream

from ...call import ownership
from ...patching import Original, Patch, wrap_subclass
from ...providers import silence
from ...providers.health import Adapters, close_adapter
from ...providers.silence import Attempt
from . import stt_stream

_Adapter = upstream.FallbackAdapter
_adapters = Adapters(
    _Adapter,
    "_stt_instances",
    upstream._STTStatus,
    "stt_availability_changed",
    upstream.AvailabilityChangedEvent,
)


async def _try_recognize(
    original: Original,
    self: _Adapter,
    *args: Any,
    stt: stt.STT[Any],
    recovering: bool = False,
    **request: Any,
) -> Any:
    health = _adapters.health(self)
    with (
        health.evidence(stt, probe=recovering) as served,
        Attempt(self._attempt_timeout, health.chores, recovering).opening(),
    ):
        event = await original(self, *args, stt=stt, recovering=recovering, **request)
    served()
    return event


def _try_recovery(self: _Adapter, *, stt: stt.STT[Any], **request: Any) -> None:
    probe = partial(self._try_recognize, stt=stt, recovering=True, **request)
    _adapters.health(self).probe(stt, "recovering_recognize_task", probe)


async def _recognize_and_probe(
    original: Original, self: _Adapter, buffer: utils.AudioBuffer, **request: Any
) -> Any:
    event = await original(self, buffer, **request)
    for provider in _adapters.health(self).behind_first_available():
        self._try_recovery(stt=provider, buffer=buffer, **request)
    return event


def _watch_provider(self: stt.STT[Any], *_: Any, **__: Any) -> None:
    if silence.current.get() and not isinstance(self, (stt.StreamAdapter, _Adapter)):
        wrap_subclass(type(self), "_recognize_impl", _watched_recognize)


def _watched_recognize(original: Original, self: stt.STT[Any], *args: Any, **kwargs: Any) -> Any:
    if (attempt := silence.current.get()) is None:
        return original(self, *args, **kwargs)

    async def request() -> Any:
        silence.current.set(None)
        return await original(self, *args, **kwargs)

    # Its own count: under a stream adapter, the stream's events say nothing of this request.
    return Attempt(attempt.timeout, attempt.chores, attempt.probe).watch(request(), self.label)


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, "recovering_recognize_task", "recovering_stream_task")
    stt_stream.plan(patch, _adapters)
    patch.uses(_Adapter, "_recognize_impl", "_try_recognize", "_try_recovery")
    patch.wrap(_Adapter, "_try_recognize", _try_recognize)
    patch.replace(_Adapter, "_try_recovery", _try_recovery)
    patch.wrap(_Adapter, "_recognize_impl", _recognize_and_probe)
    patch.wrap(_Adapter, "aclose", partial(close_adapter, _adapters))
    patch.uses(stt.STT, "recognize", "_recognize_impl")
    patch.before(stt.STT, "recognize", _watch_provider)
