"""Defect: a worker whose inference process has died fails its health check, yet goes on accepting
calls, in which the local turn detector cannot work.

Guarantee: once a call has needed that process, the worker reports that it is full, and refuses
them. A mere import starts one, so it may have no use. Affects: every supported release.
"""

from __future__ import annotations

import math
from typing import Any

from livekit.agents import AgentServer
from livekit.agents.ipc.inference_proc_executor import InferenceProcExecutor

from ..patching import Original, Patch, Slot
from ..runtime.logs import guard, logger

_is_needed = Slot[bool]("is_needed")
_is_dead = Slot[bool]("is_dead")


def _note_use(self: InferenceProcExecutor, *_: Any, **__: Any) -> None:
    _is_needed.set(self, True)


def _is_alive(executor: InferenceProcExecutor) -> bool:
    try:
        return executor.is_alive()
    except ValueError:  # older releases ask a process object that they have closed
        return False


def _has_lost_inference(server: AgentServer) -> bool:
    # `run()` sets it, and starts the process before it registers.
    executor = server._inference_executor if hasattr(server, "_inference_executor") else None
    if executor is None or server._closed or not _is_needed.get(executor):
        return False
    with guard("checking the inference process"):
        if not _is_dead.get(executor) and executor.started and not _is_alive(executor):
            _is_dead.set(executor, True)
            logger.error("the inference process has died; refusing calls until the worker restarts")
    return bool(_is_dead.get(executor))


def _is_available(original: Original, self: AgentServer, *args: Any, **kwargs: Any) -> Any:
    return not _has_lost_inference(self) and original(self, *args, **kwargs)


def _effective_load(original: Original, self: AgentServer, *args: Any, **kwargs: Any) -> Any:
    return math.inf if _has_lost_inference(self) else original(self, *args, **kwargs)


def plan(patch: Patch) -> None:
    patch.uses(AgentServer, "_update_worker_status", "_get_effective_load")
    patch.before(InferenceProcExecutor, "do_inference", _note_use)
    patch.wrap(AgentServer, "_is_available", _is_available)
    patch.wrap(AgentServer, "_get_effective_load", _effective_load)
