"""Names the provider that served a request, on the spans where upstream would."""

from __future__ import annotations

from typing import Any

from livekit.agents import telemetry
from opentelemetry import trace

from ..patching import upstream_is_at_least
from .attempt import Attempt

_names: Any = telemetry.trace_types  # older releases lack these


def name_the_winner(stream: Any, request_span: trace.Span | None, winner: Attempt) -> None:
    provider, span = winner.provider, trace.get_current_span()
    if not (span.is_recording() and upstream_is_at_least("1.8.2")):
        return
    span.set_attribute(_names.ATTR_FALLBACK_LABEL, provider.label)
    span.set_attribute(_names.ATTR_FALLBACK_INDEX, winner.request.health.providers.index(provider))
    name = _names.gen_ai_provider_name(provider.provider)
    vendor = {_names.ATTR_GEN_AI_PROVIDER_NAME: name} if name else {}
    if span is not request_span:
        span.set_attributes({_names.ATTR_GEN_AI_REQUEST_MODEL: provider.model, **vendor})
    for outer in filter(None, (request_span, stream._caller_span)):
        outer.set_attributes({_names.ATTR_GEN_AI_RESPONSE_MODEL: provider.model, **vendor})
