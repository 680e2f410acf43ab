"""Defect: the decision model adapter waits for a timed-out model to take its cancellation, and its
probes outlive their session.

Guarantee: see docs/failover.md. Affects: 1.9.0, which introduced the adapter, and later.
"""

from __future__ import annotations

import asyncio
import importlib
from functools import partial
from typing import Any

from ..aio.waiting import wait_until
from ..patching import Original, Patch
from ..patching.objects import intercepting
from ..providers.background import BackgroundTasks, spawn
from ..providers.health import Adapters, close_adapter
from ..session import lifecycle
from ..session.tasks import Role

# By name, and so without its types: older releases have no such module to check against.
upstream: Any = importlib.import_module("livekit.agents.llm.decision_fallback_adapter")

_adapters = Adapters(
    "_models", "decision_availability_changed", upstream.DecisionAvailabilityChangedEvent
)


async def _evaluate(original: Original, self: Any, **request: Any) -> Any:
    health = _adapters.health(self)
    with intercepting(health.providers, "_evaluate_impl", partial(_apart, health.background)):
        return await original(self, **request)


async def _apart(background: BackgroundTasks, evaluate: Original, model: Any) -> Any:
    task = spawn(evaluate(), name := f"{model.label} request", Role.SPEECH)
    try:
        await wait_until([task])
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
    patch.include(lifecycle.plan)
    patch.uses(adapter, "_try_recovery", "recovering_task", "create_task")
    patch.uses(adapter.__base__, "evaluate", "_evaluate_impl")
    patch.wrap(adapter, "_evaluate_impl", _evaluate)
    patch.wrap(adapter, "_try_recovery", _try_recovery)
    patch.wrap(adapter, "aclose", partial(close_adapter, _adapters))
