"""The worker's measuring of its load. Once that stops, a full worker stays full."""

from __future__ import annotations

import asyncio
from typing import Any

from livekit.agents import AgentServer

from ...patching import Original, Patch
from .supervision import REOPEN, Loop


class _Load(Loop[AgentServer]):
    name, waits = "worker_load", REOPEN


async def _measure(original: Original, self: AgentServer, *args: Any, **kwargs: Any) -> Any:
    # The loop itself is a local function, so the step of it that can fail is run again instead.
    if asyncio.current_task() is not getattr(self, "_load_task", None):
        return await original(self, *args, **kwargs)
    return await _Load(self).keep_running(lambda: original(self, *args, **kwargs))


def plan(patch: Patch) -> None:
    patch.uses(AgentServer, "run", "_invoke_load_fnc")
    patch.wrap(AgentServer, "_invoke_load_fnc", _measure)
