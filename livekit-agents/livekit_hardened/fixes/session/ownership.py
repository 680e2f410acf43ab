"""Tells the session's tasks from the application's, by the code that creates them.

A context variable cannot, since the application's tasks inherit it, and the loop's task factory is
the application's. So upstream's session modules get an `asyncio` that notes the tasks they create.
"""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import sys
from types import FrameType
from typing import Any

from ...patching import Patch
from .call import Call, Claim, Role, Task, call_of

_KEYTERMS = "livekit.agents.voice.keyterm_detection"  # from 1.6.5
_MODULES = {
    "livekit.agents.voice.agent_session": None,
    "livekit.agents.voice.agent_activity": None,
    "livekit.agents.voice.audio_recognition": None,
    "livekit.agents.voice.tool_executor": None,
    _KEYTERMS: None,
    "livekit.agents.voice.agent": Role.BACKGROUND,
    "livekit.agents.voice.filler_scheduler": Role.BACKGROUND,
    "livekit.agents.voice.generation": Role.SPEECH,
}

_CLOSERS = ("_close_soon", "_on_error")  # their task waits for the close; it is no part of it
_WORK = ("_create_speech_task", "execute", "update_agent", "start", "_setup_toolsets")


def current_claim() -> Claim | None:
    """Set if a session owns the running task."""
    try:
        return getattr(asyncio.current_task(), "_hardened_claim", None)
    except RuntimeError:  # no loop in this thread
        return None


def _owner(frame: FrameType | None) -> Call | None:
    # The object at work comes first: one session's tool may be driving another session.
    while frame is not None and frame.f_globals.get("__name__") in _MODULES:
        if frame.f_code.co_varnames[:1] == ("self",):
            actor = frame.f_locals["self"]
            if call := call_of(getattr(actor, "_session", actor)):
                return call
        frame = frame.f_back
    claim = current_claim()
    return claim.call if claim else None


def _adopt(task: Any, creator: FrameType, task_name: str | None = None) -> None:
    function = creator.f_code.co_name
    if function.endswith("_task_impl"):
        _inherit(task, Role.SPEECH)
    elif function not in _CLOSERS and (call := _owner(creator)):
        role = Role.WORK if function in _WORK else Role.BACKGROUND
        name = None
        if task_name == "AgentTask_on_exit":
            name = f"{type(creator.f_locals['self'].agent).__name__}.on_exit"
        elif task_name and task_name.startswith("tool_exec_"):
            name = f"tool {task_name.removeprefix('tool_exec_')!r}"
        elif task_name and task_name.startswith("_forward_"):
            role = Role.BACKGROUND
        call.adopt(task, role, name)


def _inherit(task: Any, role: Role) -> None:
    if parent := getattr(asyncio.current_task(), "_hardened_claim", None):
        parent.call.adopt(task, role)


class _Asyncio:
    """Stands in for `asyncio` in one module.

    Given a `role`, the module's tasks belong to whoever owns the task that creates them. That
    covers most tasks of a turn, and costs less than looking at the creator's frame.
    """

    def __init__(self, role: Role | None) -> None:
        self._role = role

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)

    def create_task(self, coro: Any, **kwargs: Any) -> Task:
        task = asyncio.create_task(coro, **kwargs)
        if self._role:
            _inherit(task, self._role)
        else:
            _adopt(task, sys._getframe(1), kwargs.get("name"))
        return task

    def ensure_future(self, awaitable: Any, **kwargs: Any) -> Any:
        future = asyncio.ensure_future(awaitable, **kwargs)
        if future is not awaitable:
            _inherit(future, Role.SPEECH)  # upstream uses it for a reply's waits
        return future

    def gather(self, *awaitables: Any, **kwargs: Any) -> Any:
        gathering = asyncio.gather(*awaitables, **kwargs)
        for child in getattr(gathering, "_children", ()):
            if child not in awaitables:
                _adopt(child, sys._getframe(1))
        return gathering


def plan(patch: Patch) -> None:
    for name, role in _MODULES.items():
        if name != _KEYTERMS or importlib.util.find_spec(name):
            patch.replace(importlib.import_module(name), "asyncio", _Asyncio(role))
