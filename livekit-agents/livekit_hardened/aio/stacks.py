"""Where a task is waiting, and whose code that is."""

from __future__ import annotations

import asyncio
import gc
import itertools
import traceback
from collections.abc import Coroutine, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .report import Location

# The awaitables behind `async for` and `__await__`, which do not expose what they drive.
_OPAQUE = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_KINDS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))

_RUNTIME = (
    *("asyncio.", "contextlib.", "uvloop.", "livekit_hardened."),
    *("opentelemetry.", "sentry_sdk.", "ddtrace.", "newrelic.", "wrapt."),
)
_FRAMEWORK = (*_RUNTIME, "livekit.agents.")
# Framework code that stands for a device or a server, and so can be the cause of a wait.
_DEVICES = tuple(
    f"livekit.agents.{name}."
    for name in ("voice.io", "voice.room_io", "voice.avatar", "voice.transcription", "llm.mcp")
)


class Frame(NamedTuple):
    frame: FrameType
    line: int

    @property
    def module(self) -> str:
        """With a trailing dot, so that a prefix matches whole names."""
        name = f"{self.frame.f_globals.get('__name__')}."
        # The tests in this package play the application.
        return name.replace("livekit_hardened.confirm.", "confirm.")

    @property
    def location(self) -> Location:
        return Location(self.frame.f_code.co_filename, self.line, self.frame.f_code.co_name)

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    @property
    def owner(self) -> object:
        """A method's `self`. None in a plain function."""
        is_method = self.frame.f_code.co_varnames[:1] == ("self",)
        return self.frame.f_locals.get("self") if is_method else None

    @property
    def is_runtime(self) -> bool:
        return self.module.startswith(_RUNTIME)

    @property
    def is_framework(self) -> bool:
        return self.module.startswith(_FRAMEWORK)

    @property
    def name(self) -> str:
        owner = self.owner
        return self.function if owner is None else f"{type(owner).__name__}.{self.function}"


def of_task(task: asyncio.Task[Any]) -> list[Frame]:
    """Outermost first. `Task.get_stack` gives only that one for a suspended task."""
    if task.done():  # on Python 3.12.1, get_coro() of a finished eager task crashes the process
        return []
    frames = []
    awaiting: Any = task.get_coro()
    while awaiting is not None:
        frame, awaiting = _unwrap(awaiting)
        if frame is not None and not _only_passes_on(frame, awaiting):
            frames.append(Frame(frame, frame.f_lineno))
    return frames


def _unwrap(awaitable: Any) -> tuple[FrameType | None, object]:
    """Its frame, and what it is waiting for in turn."""
    if type(awaitable).__name__ in _OPAQUE:
        return None, next(iter(gc.get_referents(awaitable)), None)
    for frame_field, next_field in _KINDS:
        if frame := getattr(awaitable, frame_field, None):
            return frame, getattr(awaitable, next_field)
    # A task factory may wrap the coroutine in an object that drives it.
    fields = getattr(awaitable, "__dict__", {}) if isinstance(awaitable, Coroutine) else {}
    return None, next((field for field in fields.values() if isinstance(field, Coroutine)), None)


def _only_passes_on(frame: FrameType, awaited: object) -> bool:
    """It awaits a coroutine that it was given, as the wrapper of a task factory does."""
    code, values = frame.f_code, frame.f_locals
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
    return awaited is not None and any(values.get(name) is awaited for name in given)


def of_error(error: BaseException) -> list[Frame]:
    """From the framework's first frame on. Those before it are a task factory's."""
    frames = (Frame(*entry) for entry in traceback.walk_tb(error.__traceback__))
    return list(itertools.dropwhile(lambda frame: not frame.module.startswith(_FRAMEWORK), frames))


def component(frames: Sequence[Frame]) -> list[Frame]:
    """The frames of the hook, tool, provider or device at work, without the libraries it calls.

    Empty for a task that only passes things between others.
    """
    found = [frame for frame in frames if not frame.module.startswith(_FRAMEWORK)]
    found = found or [frame for frame in frames if frame.module.startswith(_DEVICES)]
    return [frame for frame in found if _package(frame) == _package(found[0])]


def locate(frames: Sequence[Frame]) -> Location | None:
    found = component(frames) or [frame for frame in frames if not frame.is_runtime]
    return found[-1].location if found else None


def waiting_at(task: asyncio.Task[Any]) -> Location | None:
    return locate(of_task(task))


def name_of(task: asyncio.Task[Any]) -> str:
    """Its outermost function. A task's own name is anyone's to change, and Sentry does."""
    frames = [frame for frame in of_task(task) if not frame.is_runtime]
    return frames[0].name if frames else task.get_name()


def _package(frame: Frame) -> list[str]:
    parts = frame.module.split(".")
    return parts[:3] if parts[0] == "livekit" else parts[:1]
