"""Counts each provider that a fallback adapter marks down, by the adapter's own event."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from ...patching import Patch, upstream_is_at_least
from ...runtime import metrics

# The kind, its module, adapter and first release; the adapter's list and the event's field.
_ADAPTERS = (
    ("llm", "llm", "FallbackAdapter", "1.6.4", "_llm_instances", "llm"),
    ("tts", "tts", "FallbackAdapter", "1.6.4", "_tts_instances", "tts"),
    ("stt", "stt", "FallbackAdapter", "1.6.4", "_stt_instances", "stt"),
    ("realtime", "llm", "RealtimeModelFallbackAdapter", "1.6.5", "_models", "realtime_model"),
    ("decision", "llm", "DecisionModelFallbackAdapter", "1.9.0", "_models", "model"),
)


def _listen(kind: str, listed: str, field: str, self: Any, *_: Any, **__: Any) -> None:
    providers = getattr(self, listed)
    for provider in providers:  # the worker cannot know these as it starts
        labels = {k: [v] for k, v in metrics.naming(kind, provider, providers).items()}
        metrics.FAILOVERS.start_at_zero(**labels)
        metrics.RACES.start_at_zero(**labels, result=["won"])

    def count(event: Any) -> None:
        if not event.available:
            metrics.FAILOVERS.record(**metrics.naming(kind, getattr(event, field), providers))

    self.on(f"{kind}_availability_changed", count)


def plan(patch: Patch) -> None:
    for kind, package, name, first_release, listed, field in _ADAPTERS:
        if upstream_is_at_least(first_release):
            adapter = getattr(importlib.import_module(f"livekit.agents.{package}"), name)
            patch.after(adapter, "__init__", partial(_listen, kind, listed, field))
