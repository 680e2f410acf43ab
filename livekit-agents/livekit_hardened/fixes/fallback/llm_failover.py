"""Defect: the LLM adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, and its probes outlive it.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents import llm, telemetry
from livekit.agents.llm import fallback_adapter as upstream

from ...patching import Original, Patch
from . import limits
from .health import close_adapter, drain, run_and_probe, tracker
from .silence import watch_streams

_health = tracker("llm", upstream.AvailabilityChangedEvent)


def _try_generate(original: Original, self: Any, *, llm: Any, check_recovery: bool = False) -> Any:
    adapter, chunks = self._fallback_adapter, original(self, llm=llm, check_recovery=check_recovery)
    return _health(adapter).attempt(llm, chunks, adapter._attempt_timeout, probe=check_recovery)


def _try_recovery(self: Any, provider: Any) -> None:
    async def probe() -> None:
        # As in upstream's probes from 1.8.9: the turn's span attributes are not a probe's.
        if turn := getattr(getattr(telemetry, "gen_ai", None), "_llm_request_attributes", None):
            turn.set(None)
        await drain(self._try_generate(llm=provider, check_recovery=True))

    self._hardened_probed.add(id(provider))
    _health(self._fallback_adapter).probe(provider, "recovering_task", probe)


def plan(patch: Patch) -> None:
    stream = upstream.FallbackLLMStream
    patch.require(upstream.FallbackAdapter, "_llm_instances", "_status", "_attempt_timeout")
    patch.require(stream, "_fallback_adapter")
    patch.wrap(stream, "_try_generate")(_try_generate)
    patch.replace(stream, "_try_recovery", _try_recovery)
    patch.wrap(stream, "_run", bare=True)(partial(run_and_probe, _health))
    patch.wrap(upstream.FallbackAdapter, "aclose")(partial(close_adapter, _health))
    watch_streams(patch, llm.LLMStream, "_llm", (stream,), busy_timeouts=limits.BUSY_LLM_TIMEOUTS)
