"""Tells the session's tasks from the application's, by the code that creates them.

A context variable cannot, since the application's tasks inherit it, and the loop's task factory is
the application's. So upstream's session modules get an `asyncio` that notes the tasks they create.
"""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

from livekit.agents import AgentSession
from livekit.agents.voice import generation
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.tool_executor import _ToolExecutor

from ..aio.waiting import Task
from ..patching import Patch, upstream_is_at_least
from ..runtime.logs import log_own_error
from .call import Call
from .state import call_of
from .tasks import CLAIM_FIELD, Role, served_task

_Adoption = tuple[Call | None, Role, str | None]
"""With no call, the task belongs to whoever owns the task that creates it."""

# Each module under `voice`, its first release, and the role of all its tasks if they share one.
_MODULES = (
    ("agent_session", "1.6.4", None),
    ("agent_activity", "1.6.4", None),
    ("audio_recognition", "1.6.4", None),
    ("tool_executor", "1.6.4", None),
    ("keyterm_detection", "1.6.5", None),
    ("amd.detector", "1.9.0", None),
    ("amd._stt", "1.9.0", Role.BACKGROUND),
    ("agent", "1.6.4", Role.BACKGROUND),
    ("filler_scheduler", "1.6.4", Role.BACKGROUND),
    ("generation", "1.6.4", Role.SPEECH),
)
_NAMES = {f"livekit.agents.voice.{name}" for name, _, _ in _MODULES}

# By the function that creates the task. Any other's task is in the background.
_ROLES = {
    "_close_soon": None,  # these two wait for the close, and are no part of it
    "_on_error": None,
    "_create_speech_task": Role.RELAY,
    "update_agent": Role.RELAY,
    "start": Role.RELAY,
    "_finish": Role.RELAY,  # AMD's clean-up
    "execute": Role.WORK,
    "_pipeline_reply_task_impl": Role.SPEECH,
    "_realtime_generation_task_impl": Role.SPEECH,
}
# What these gather is a call on each toolset.
_GATHER_TOOLSETS = ("_setup_toolsets", "aclose", "_aclose_impl", "_teardown_activity")
_TOOL, _ON_EXIT = "tool_exec_", "AgentTask_on_exit"
_NODES = ("_llm_inference_task", "_tts_inference_task", "_text_forwarding_task")
_FORWARDERS = ("_forward_audio_task", "_forward_video_task")
_NODE: _Adoption = None, Role.NODE, None
_SPEECH: _Adoption = None, Role.SPEECH, None


def spawn_for(adoption: _Adoption | None, work: Coroutine[Any, Any, Any], **options: Any) -> Task:
    """Create a task that is its session's from its first step on, and serves the running task."""
    serves = served_task() if adoption and adoption[1] is not Role.PROBE else None
    return _spawn(adoption, work, options, serves)


def _spawn(
    adoption: _Adoption | None, work: Any, options: dict[str, Any], serves: Task | None = None
) -> Task:
    parent = getattr(asyncio.current_task(), CLAIM_FIELD, None)
    if adoption is None or (call := adoption[0] or (parent and parent.call)) is None:
        return asyncio.create_task(work, **options)
    _, role, name = adoption
    if asyncio.get_running_loop().get_task_factory() is None:
        task = asyncio.create_task(work, **options)
        call.tasks.adopt(task, role, name, serves)
        return task
    return _spawn_by_factory(work, options, lambda task: call.tasks.adopt(task, role, name, serves))


def _spawn_by_factory(work: Any, options: dict[str, Any], adopt: Callable[[Any], None]) -> Task:
    """The factory may be eager, and run the first step before it returns the task."""

    def adopt_once(task: object) -> None:
        if not hasattr(task, CLAIM_FIELD):
            adopt(task)

    async def adopt_and_run() -> Any:
        adopt_once(asyncio.current_task())
        return await work

    runner: Any = adopt_and_run()
    runner.__qualname__ = getattr(work, "__qualname__", "")  # tracers name their spans by it
    task = asyncio.create_task(runner, **options)
    task.add_done_callback(lambda _: work.close())  # if cancelled before its first step
    adopt_once(task)
    return task


def _owner(frame: FrameType | None) -> Call | None:
    """The object at work comes before the running task: a tool may be driving another session."""
    while frame is not None and frame.f_globals.get("__name__") in _NAMES:
        if frame.f_code.co_varnames[:1] == ("self",):
            actor = frame.f_locals["self"]
            if call := call_of(getattr(actor, "_session", actor)):
                return call
        frame = frame.f_back
    return None


def _adoption_by(creator: FrameType, task_name: str = "", coroutine: str = "") -> _Adoption | None:
    function, name = creator.f_code.co_name, None
    if (role := _ROLES.get(function, Role.BACKGROUND)) is None:
        return None
    try:
        if task_name.startswith(_TOOL):
            name = f"tool {task_name.removeprefix(_TOOL)!r}"
        elif task_name == _ON_EXIT:
            role, name = Role.WORK, f"{type(creator.f_locals['self'].agent).__name__}.on_exit"
        elif coroutine in _FORWARDERS or task_name in _FORWARDERS:  # a wrapper may hide the first
            role = Role.BACKGROUND
        elif function == "_create_speech_task" and creator.f_locals["speech_handle"] is None:
            role = Role.WORK  # with no speech to run, it runs a hook
        return None if role is Role.SPEECH else _owner(creator), role, name
    except Exception:
        log_own_error("finding a task's session")
        return None


class _Spawner:
    """Creates one module's tasks.

    Given a `role`, it does not look at the creator's frame. That covers most tasks of a turn.
    """

    def __init__(self, role: Role | None) -> None:
        self._adoption = (None, role, None) if role else None
        self._serves = role is Role.BACKGROUND  # a node or a tool starts these for itself

    def create_task(self, coro: Any, **options: Any) -> Task:
        if self._serves:
            return spawn_for(self._adoption, coro, **options)
        name, coroutine = options.get("name") or "", getattr(coro, "__name__", "")
        adoption = self._adoption or _adoption_by(sys._getframe(1), name, coroutine)
        return _spawn(_NODE if coroutine in _NODES else adoption, coro, options)

    def ensure_future(self, awaitable: Any, **options: Any) -> Any:
        if options or not asyncio.iscoroutine(awaitable):
            return asyncio.ensure_future(awaitable, **options)
        return _spawn(_SPEECH, awaitable, options)  # upstream uses it for a reply's waits

    def gather(self, *awaitables: Any, **options: Any) -> Any:
        if not any(map(asyncio.iscoroutine, awaitables)):
            return asyncio.gather(*awaitables, **options)
        creator = sys._getframe(1)
        adoption = self._adoption or _adoption_by(creator)
        if adoption and not self._adoption and creator.f_code.co_name in _GATHER_TOOLSETS:
            adoption = adoption[0], Role.TOOLSET, None
        children = [
            _spawn(adoption, child, {}) if asyncio.iscoroutine(child) else child
            for child in awaitables
        ]
        return asyncio.gather(*children, **options)


def _check_names(patch: Patch) -> None:
    """Those by which `_adoption_by` and `_Spawner` tell a task's role."""
    patch.uses(_ToolExecutor, "execute", _TOOL)
    patch.uses(generation, "perform_llm_inference", _NODES[0])
    patch.uses(generation, "perform_tts_inference", _NODES[1])
    patch.uses(generation, "perform_text_forwarding", _NODES[2])
    for forwarder in _FORWARDERS:
        patch.require(AgentSession, forwarder)
    patch.takes(AgentActivity, "_create_speech_task", "speech_handle")
    patch.uses(AgentActivity, "drain", "_create_speech_task", _ON_EXIT)
    patch.uses(AgentActivity, "start", "_create_speech_task")


def plan(patch: Patch) -> None:
    for name, first_release, role in _MODULES:
        if upstream_is_at_least(first_release):
            module = importlib.import_module(f"livekit.agents.voice.{name}")
            patch.stand_in_for_asyncio(module, _Spawner(role))
    _check_names(patch)
