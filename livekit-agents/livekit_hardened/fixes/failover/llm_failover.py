"""Defect: the LLM adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, and its probes outlive it.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents import llm, telemetry
from livekit.agents.llm import fallback_adapter as upstream

from ...call import ownership
from ...patching import Original, Patch
from ...providers import limits
from ...providers.health import Adapters, close_adapter, discard_output, probed_by, run_and_probe
from ...providers.silence import watch_streams
from ...seams import upstream_is_at_least

_Stream = upstream.FallbackLLMStream
_adapters = Adapters(
    upstream.FallbackAdapter,
    "_llm_instances",
    upstream._LLMStatus,
    "llm_availability_changed",
    upstream.AvailabilityChangedEvent,
)


def _try_generate(
    original: Original,
    self: _Stream,
    *args: Any,
    llm: llm.LLM[Any],
    check_recovery: bool = False,
    **kwargs: Any,
) -> Any:
    chunks = original(self, *args, llm=llm, check_recovery=check_recovery, **kwargs)
    adapter = self._fallback_adapter
    health = _adapters.health(adapter)
    return health.attempt(llm, chunks, adapter._attempt_timeout, probe=check_recovery)


def _try_recovery(self: _Stream, provider: llm.LLM[Any]) -> None:
    async def probe() -> None:
        if upstream_is_at_least("1.8.9"):  # the turn's span attributes are not a probe's
            telemetry.gen_ai._llm_request_attributes.set(None)
        await discard_output(self._try_generate(llm=provider, check_recovery=True))

    probed_by(self).add(id(provider))
    _adapters.health(self._fallback_adapter).probe(provider, "recovering_task", probe)


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, "recovering_task")
    patch.require(upstream.FallbackAdapter, "_attempt_timeout")
    patch.require(_Stream, "_fallback_adapter")
    if upstream_is_at_least("1.8.9"):
        patch.require(telemetry.gen_ai, "_llm_request_attributes")
    patch.uses(_Stream, "_run", "_try_generate", "_try_recovery")
    patch.wrap(_Stream, "_try_generate", _try_generate)
    patch.replace(_Stream, "_try_recovery", _try_recovery)
    patch.wrap(_Stream, "_run", partial(run_and_probe, _adapters), bare=True)
    patch.wrap(upstream.FallbackAdapter, "aclose", partial(close_adapter, _adapters))
    watch_streams(patch, llm.LLMStream, "_llm", (_Stream,), busy_timeouts=limits.BUSY_LLM_TIMEOUTS)
