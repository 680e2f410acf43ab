"""Defect: both request paths share one recovery slot per provider, the streamed path never probes
a provider that it skipped, and probes outlive `aclose()`.

Guarantee: one probe per path per provider; `aclose()` ends them all and none starts afterwards.
Affects: 1.6.4 to 1.6.8.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.utils import aio

from ..patching import Original, Patch, Slot, attached

_Chunked = upstream.FallbackChunkedStream
_Streamed = upstream.FallbackSynthesizeStream


@dataclass
class _Recovery:
    probes: dict[tuple[type, int], asyncio.Task[None] | None] = field(default_factory=dict)
    closed: bool = False


_recovery = attached("recovery", lambda _: _Recovery())
_deferred = Slot[list[Callable[[], None]]]("deferred_probes")


def _probe(
    original: Original, self: _Chunked | _Streamed, tts: tts.TTS[Any], *args: Any, **kwargs: Any
) -> None:
    """Let upstream start its probe, with this path's slot standing in for the shared one."""
    adapter = self._fallback_adapter
    recovery = _recovery(adapter)
    if recovery.closed:
        return
    index = adapter._tts_instances.index(tts)
    status: Any = adapter._status[index]  # later releases have no `recovering_task`
    status.recovering_task = recovery.probes.get((type(self), index))
    original(self, tts, *args, **kwargs)
    recovery.probes[type(self), index], status.recovering_task = status.recovering_task, None


def _probe_after_request(original: Original, self: _Streamed, *args: Any, **kwargs: Any) -> None:
    """A probe repeats the request's text, and none has been read when a provider is skipped."""
    probe = functools.partial(_probe, original, self, *args, **kwargs)
    if (deferred := _deferred.get(self)) is None:
        probe()
    else:
        deferred.append(probe)


async def _run(original: Original, self: _Streamed, *args: Any, **kwargs: Any) -> None:
    deferred = _deferred.set(self, [])
    try:
        await original(self, *args, **kwargs)
    finally:
        _deferred.clear(self)
        for probe in deferred:
            probe()


async def _aclose(
    original: Original, self: upstream.FallbackAdapter, *args: Any, **kw: Any
) -> None:
    recovery = _recovery(self)
    recovery.closed = True
    probes = [probe for probe in recovery.probes.values() if probe]
    await aio.cancel_and_wait(*probes)
    await original(self, *args, **kw)


def plan(patch: Patch) -> None:
    for stream in (_Chunked, _Streamed):
        patch.uses(stream, "_try_recovery", "recovering_task", "tts")
    patch.wrap(_Chunked, "_try_recovery", _probe)
    patch.wrap(_Streamed, "_try_recovery", _probe_after_request)
    patch.wrap(_Streamed, "_run", _run)
    patch.wrap(upstream.FallbackAdapter, "aclose", _aclose)
