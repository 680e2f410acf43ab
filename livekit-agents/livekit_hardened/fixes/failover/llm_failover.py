"""Defect: the LLM adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, and its probes outlive it.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents import llm, metrics, telemetry
from livekit.agents.llm import fallback_adapter as upstream

from ...call import ownership
from ...patching import Original, Patch, Slot
from ...providers.attempt import Attempt, follow_streams
from ...providers.health import Adapters, close_adapter, discard_output, probed_by, probing_the_rest
from ...providers.race import Race
from ...seams import upstream_is_at_least

_Stream = upstream.FallbackLLMStream
_adapters = Adapters(
    upstream.FallbackAdapter,
    "_llm_instances",
    upstream._LLMStatus,
    "llm_availability_changed",
    upstream.AvailabilityChangedEvent,
)


class _Race(Race[llm.ChatChunk]):
    def __init__(self, stream: _Stream, *, is_probe: bool = False) -> None:
        self._stream, self._adapter = stream, stream._fallback_adapter
        health = _adapters.health(self._adapter)
        super().__init__(health, self._adapter._attempt_timeout, is_probe=is_probe)

    def order(self) -> list[llm.LLM[Any]]:
        providers = self._adapter._llm_instances
        if upstream_is_at_least("1.8.5"):  # a sticky adapter begins with the last one to serve
            return [providers[index] for index in self._adapter._llm_order()]
        return providers

    def is_content(self, output: llm.ChatChunk) -> bool:
        return bool(output.delta and (output.delta.content or output.delta.tool_calls))

    def note_winner(self, winner: Attempt) -> None:
        self._stream._current_stream = winner.stream
        if upstream_is_at_least("1.6.10"):
            self._adapter._active_instance = winner.provider

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.LLMMetrics:
        """Only the provider knows the tokens, and it tells them last."""
        return metrics.LLMMetrics(
            ttft=-1.0,
            cancelled=True,
            completion_tokens=0,
            prompt_tokens=0,
            prompt_cached_tokens=0,
            total_tokens=0,
            tokens_per_second=0.0,
            **fields,
        )


_race = Slot[_Race]("race")


async def _run(original: Original, self: _Stream, *args: Any, **kwargs: Any) -> None:
    race = _race.set(self, _Race(self))
    with probing_the_rest(race.health, self):
        try:
            race.begin(race.order)
            await original(self, *args, **kwargs)
        finally:
            _race.clear(self)
            await race.aclose()


def _try_generate(
    original: Original,
    self: _Stream,
    *args: Any,
    llm: llm.LLM[Any],
    check_recovery: bool = False,
    **kwargs: Any,
) -> Any:
    def ask(provider: Any) -> Any:
        return original(self, *args, llm=provider, check_recovery=check_recovery, **kwargs)

    if check_recovery:
        return _Race(self, is_probe=True).probe(llm, ask)
    race = _race.get(self)
    return race.turn(llm, ask) if race else ask(llm)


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
    patch.require(_Stream, "_fallback_adapter", "_current_stream")
    if upstream_is_at_least("1.6.10"):
        patch.require(upstream.FallbackAdapter, "_active_instance")
    if upstream_is_at_least("1.8.5"):
        patch.calls(upstream.FallbackAdapter, "_llm_order")
        patch.uses(_Stream, "_run", "_llm_order")
    if upstream_is_at_least("1.8.9"):
        patch.require(telemetry.gen_ai, "_llm_request_attributes")
    patch.uses(_Stream, "_run", "_try_generate", "_try_recovery", "available")
    patch.uses(_Stream, "_try_generate", "chat")
    patch.require(metrics.LLMMetrics, "ttft", "completion_tokens", "prompt_tokens", "total_tokens")
    patch.require(metrics.LLMMetrics, "prompt_cached_tokens", "tokens_per_second")
    patch.wrap(_Stream, "_try_generate", _try_generate)
    patch.replace(_Stream, "_try_recovery", _try_recovery)
    patch.wrap(_Stream, "_run", _run, bare=True)
    patch.wrap(upstream.FallbackAdapter, "aclose", partial(close_adapter, _adapters))
    follow_streams(patch, llm.LLMStream, "_task")
