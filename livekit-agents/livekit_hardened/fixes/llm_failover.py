"""Defect: the LLM adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, moves a tool chain between models, and its probes outlive it.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from livekit.agents import APIError, llm, metrics, telemetry
from livekit.agents.llm import fallback_adapter as upstream

from ..patching import Original, Patch, Slot, attached, upstream_is_at_least
from ..providers import repeatable, spans
from ..providers.attempt import Attempt, follow
from ..providers.health import Adapters, close_adapter
from ..providers.plugins import has_content
from ..providers.probe import start_probe
from ..providers.race import Race
from ..providers.request import Request
from ..runtime.logs import logger
from ..session import lifecycle

_Stream = upstream.FallbackLLMStream
_adapters = Adapters(
    "_llm_instances", "llm_availability_changed", upstream.AvailabilityChangedEvent
)

# On an adapter: which model made each of the latest tool calls, by the call's id.
_callers = attached("tool_callers", lambda _: dict[str, llm.LLM[Any]]())
_REMEMBERED_CALLS = 1000
_has_explained = Slot[bool]("explained")


class _Chat(Request[llm.ChatChunk]):
    probe_field = "recovering_task"
    default_timeout = 5.0  # the adapter's `attempt_timeout`
    empty_answer_waits = math.inf  # a model that is asked first may be thinking

    def __init__(self, stream: _Stream) -> None:
        self._stream, self._adapter = stream, stream._fallback_adapter
        super().__init__(_adapters.health(self._adapter), self._adapter._attempt_timeout)
        self._serving: llm.LLM[Any]
        self._order = list(self.health.providers)
        if upstream_is_at_least("1.8.5"):  # a sticky adapter begins with the last one to serve
            self._order = [self._order[index] for index in self._adapter._llm_order()]
        self._may_race: dict[int, bool] = {}
        self._stay_in_tool_chain()

    def _stay_in_tool_chain(self) -> None:
        """A model may refuse to go on from another's tool call, as Gemini does."""
        for item in reversed(self._stream._chat_ctx.items):
            if item.type == "message" and item.role == "user":
                return
            if item.type == "function_call" and (
                model := _callers(self._adapter).get(item.call_id)
            ):
                place = self._order.index(model)
                overtaken = filter(self.health.available, self._order[:place])
                if self.health.available(model) and all(map(self.may_race, (model, *overtaken))):
                    self._order.insert(0, self._order.pop(place))
                    self.in_tool_chain = True
                return

    def order(self) -> list[llm.LLM[Any]]:
        return self._order

    def may_race(self, provider: llm.LLM[Any]) -> bool:
        """Worked out only when needed: a healthy request never asks it of a backup."""
        if (key := id(provider)) not in self._may_race:
            about = self._stream._tools, self._stream._extra_kwargs
            self._may_race[key] = repeatable.may_race(self._adapter, provider, *about)
        return self._may_race[key]

    def explain(self) -> None:
        if unknown := [provider.label for provider in self._order if not self.may_race(provider)]:
            logger.info(
                "not racing %s: a request to it may run tools or keep a conversation. If it is "
                "safe to send one twice, call livekit_hardened.set_hedge_delay() on its adapter",
                ", ".join(unknown),
            )
        _has_explained.set(self._adapter, bool(unknown))

    def may_ask_twice(self, provider: llm.LLM[Any]) -> bool:
        return repeatable.may_ask_twice(provider, self._stream._tools, self._stream._extra_kwargs)

    def is_up_once_served(self, provider: llm.LLM[Any]) -> bool:
        """An unknown model only as on stock, or it would be asked before one that has recovered."""
        return self.may_race(provider) or (upstream_is_at_least("1.8.5") and self._adapter._sticky)

    def may_start_over(self) -> bool:
        return self._adapter._retry_on_chunk_sent

    def ask(self, attempt: Attempt) -> AsyncGenerator[llm.ChatChunk, None]:
        if attempt.is_probe and upstream_is_at_least("1.8.9"):
            telemetry.gen_ai._llm_request_attributes.set(None)  # the turn's are not a probe's
        chunks: Any = self._stream._try_generate(
            llm=attempt.provider, check_recovery=attempt.is_probe
        )
        return chunks  # type: ignore[no-any-return]

    def is_content(self, attempt: Attempt, output: llm.ChatChunk) -> bool:
        return has_content(output)

    async def begin_output(self, attempt: Attempt) -> None:
        """Upstream takes the last provider to give any chunk for the one that serves."""
        adapter, self._serving = self._adapter, attempt.provider
        self._stream._current_stream = attempt.stream
        if upstream_is_at_least("1.6.10"):
            adapter._active_instance = attempt.provider
        if upstream_is_at_least("1.8.5"):
            adapter._attempt_id += 1
            self.health.status(attempt.provider).selection_id = adapter._attempt_id

    def deliver(self, output: llm.ChatChunk) -> None:
        if output.delta and output.delta.tool_calls:
            self.has_called_tool = True
            callers = _callers(self._adapter)
            callers.update((call.call_id, self._serving) for call in output.delta.tool_calls)
            while len(callers) > _REMEMBERED_CALLS:
                del callers[next(iter(callers))]
        self._stream._event_ch.send_nowait(output)

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.LLMMetrics:
        """Only the provider knows the tokens, and it tells them last."""
        return metrics.LLMMetrics(
            ttft=fields["duration"],
            cancelled=True,
            completion_tokens=0,
            prompt_tokens=0,
            prompt_cached_tokens=0,
            total_tokens=0,
            tokens_per_second=0.0,
            **fields,
        )

    def probe(self, provider: llm.LLM[Any]) -> None:
        if self.may_race(provider):
            start_probe(self, provider)
        else:
            self._stream._try_recovery(provider)


async def _run(original: Original, self: _Stream, *args: Any, **kwargs: Any) -> None:
    request = _Chat(self)
    has_explained = _has_explained.get(self._fallback_adapter)
    may_race_first = request.may_race(request.order()[0])
    if has_explained is None or not (has_explained or may_race_first):
        request.explain()
    if not (may_race_first or any(map(request.may_race, request.order()))):
        await original(self, *args, **kwargs)
        return
    winner = await Race(request).run()
    if winner.error:
        if isinstance(winner.error, APIError):  # before 1.8.2, upstream would give it all again
            winner.error.retryable = False
        raise winner.error
    spans.name_the_winner(self, self._llm_request_span, winner)


def _try_recovery(
    original: Original, self: _Stream, llm: llm.LLM[Any], *args: Any, **kwargs: Any
) -> None:
    start = partial(original, self, llm, *args, **kwargs)
    _adapters.health(self._fallback_adapter).probe_as_stock(llm, _Chat.probe_field, start)


def plan(patch: Patch) -> None:
    adapter = upstream.FallbackAdapter
    patch.include(lifecycle.plan)
    patch.uses(_Stream, "_try_generate", "chat")
    patch.knows_body(_Stream, "_run")
    patch.knows_body(_Stream, "_try_recovery")
    patch.wrap(_Stream, "_run", _run, bare=True)
    patch.wrap(_Stream, "_try_recovery", _try_recovery)
    patch.wrap(adapter, "aclose", partial(close_adapter, _adapters))
    follow(patch, llm.LLM, llm.LLMStream)
