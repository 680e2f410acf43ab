"""Defect: the decision model adapter waits for a timed-out model to take its cancellation, and its
probes outlive their session.

Guarantee: see docs/failover.md. Affects: 1.9.0, which introduced the adapter, and later.
"""

from __future__ import annotations

import asyncio
import importlib
from contextvars import ContextVar
from functools import partial
from typing import Any

from ...call import ownership
from ...call.tasks import Role
from ...patching import Original, Patch, wrap_subclass
from ...providers.background import BackgroundTasks, spawn
from ...providers.health import Adapters, close_adapter

# By name, and so without its types: older releases have no such module to check against.
upstream: Any = importlib.import_module("livekit.agents.llm.decision_fallback_adapter")

_adapters = Adapters(
    upstream.DecisionModelFallbackAdapter,
    "_models",
    upstream._ModelStatus,
    "decision_availability_changed",
    upstream.DecisionAvailabilityChangedEvent,
)

# Set while an adapter is asking its models. Tasks inherit it, but it times nothing: upstream does.
_background: ContextVar[BackgroundTasks | None] = ContextVar("background", default=None)


async def _evaluate(original: Original, self: Any, **request: Any) -> Any:
    health = _adapters.health(self)
    for model in health.providers:
        wrap_subclass(type(model), "_evaluate_impl", _evaluate_apart)
    outer = _background.get()
    _background.set(health.background)
    try:
        return await original(self, **request)
    finally:
        _background.set(outer)


async def _evaluate_apart(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if (background := _background.get()) is None:
        return await original(self, *args, **kwargs)

    async def request() -> Any:
        _background.set(None)
        return await original(self, *args, **kwargs)

    name = f"{self.label} request"
    task = spawn(request(), name, Role.SPEECH)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:  # upstream's timeout, which would wait for the task to unwind
        task.cancel()
        background.finish_in_background(task, name)
        raise
    return task.result()


def _try_recovery(original: Original, self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    start = partial(original, self, model, *args, **kwargs)
    _adapters.health(self).probe_as_stock(model, "recovering_task", start)


def plan(patch: Patch) -> None:
    adapter = upstream.DecisionModelFallbackAdapter
    patch.include(ownership.plan)
    _adapters.require(patch, "recovering_task")
    patch.uses(adapter, "_try_recovery", "recovering_task", "create_task")
    patch.uses(adapter.__base__, "evaluate", "_evaluate_impl")
    request = dict.fromkeys(("input", "decisions", "conn_options", "extra_headers"))
    patch.awaits(adapter, "_evaluate_impl", **request)
    patch.wrap(adapter, "_evaluate_impl", _evaluate)
    patch.wrap(adapter, "_try_recovery", _try_recovery)
    patch.wrap(adapter, "aclose", partial(close_adapter, _adapters))
