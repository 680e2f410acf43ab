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

from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.utils import aio

from ...patching import Original, Patch, attached


@dataclass
class _Recovery:
    probes: dict[tuple[type, int], asyncio.Task[None] | None] = field(default_factory=dict)
    closed: bool = False


_recovery = attached("_hardened_recovery", lambda _: _Recovery())


def _probe(path: type, original: Original, stream: Any, tts: Any) -> None:
    """Let upstream start its probe, with this path's slot standing in for the shared one."""
    adapter = stream._fallback_adapter
    recovery = _recovery(adapter)
    if recovery.closed:
        return
    index = adapter._tts_instances.index(tts)
    status = adapter._status[index]
    status.recovering_task = recovery.probes.get((path, index))
    original(stream, tts)
    recovery.probes[path, index], status.recovering_task = status.recovering_task, None


def plan(patch: Patch) -> None:
    chunked, streamed = upstream.FallbackChunkedStream, upstream.FallbackSynthesizeStream
    patch.require(upstream.FallbackAdapter, "_status", "_tts_instances")
    patch.require(upstream._TTSStatus, "recovering_task")
    patch.require(chunked, "_fallback_adapter")
    patch.require(streamed, "_fallback_adapter")

    patch.wrap(chunked, "_try_recovery")(functools.partial(_probe, chunked))

    @patch.wrap(streamed, "_try_recovery")
    def defer_probe(original: Original, self: Any, tts: Any) -> None:
        # A probe repeats the request's text, and none has been read when a provider is skipped.
        self._hardened_due.append(functools.partial(_probe, streamed, original, self, tts))

    @patch.wrap(streamed, "_run")
    async def run(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
        due: list[Callable[[], None]] = []
        self._hardened_due = due
        try:
            await original(self, *args, **kwargs)
        finally:
            while due:
                due.pop(0)()

    @patch.wrap(upstream.FallbackAdapter, "aclose")
    async def aclose(original: Original, self: Any) -> None:
        recovery = _recovery(self)
        recovery.closed = True
        await aio.cancel_and_wait(*filter(None, recovery.probes.values()))
        await original(self)
