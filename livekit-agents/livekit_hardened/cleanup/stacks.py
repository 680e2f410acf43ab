"""Where a task is waiting, and whose code that is."""

from __future__ import annotations

import asyncio
import gc
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from .report import Location

# The awaitables behind `async for` and `__await__`, which do not expose what they drive.
_OPAQUE = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_KINDS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))

_RUNTIME = ("asyncio.", "contextlib.", "opentelemetry.", "uvloop.", "livekit_hardened.")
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
        return f"{self.frame.f_globals.get('__name__')}."

    @property
    def location(self) -> Location:
        return Location(self.frame.f_code.co_filename, self.line, self.frame.f_code.co_name)

    @property
    def name(self) -> str:
        code = self.frame.f_code
        if code.co_varnames[:1] == ("self",) and "self" in self.frame.f_locals:
            return f"{type(self.frame.f_locals['self']).__name__}.{code.co_name}"
        return code.co_name


def of_task(task: asyncio.Task[Any]) -> list[Frame]:
    """Outermost first. `Task.get_stack` gives only that one for a suspended task."""
    frames = []
    awaiting: Any = task.get_coro()
    while awaiting is not None:
        if type(awaiting).__name__ in _OPAQUE:
            awaiting = next(iter(gc.get_referents(awaiting)), None)
            continue
        for frame_field, next_field in _KINDS:
            if frame := getattr(awaiting, frame_field, None):
                frames.append(Frame(frame, frame.f_lineno))
                awaiting = getattr(awaiting, next_field)
                break
        else:
            break
    return frames


def of_error(error: BaseException) -> list[Frame]:
    return [Frame(*entry) for entry in traceback.walk_tb(error.__traceback__)]


def component(frames: Sequence[Frame]) -> list[Frame]:
    """The frames of the hook, tool, provider or device at work, without the libraries it calls.

    Empty for a task that only passes things between others.
    """
    found = [frame for frame in frames if not frame.module.startswith(_FRAMEWORK)]
    found = found or [frame for frame in frames if frame.module.startswith(_DEVICES)]
    return [frame for frame in found if _package(frame) == _package(found[0])]


def locate(frames: Sequence[Frame]) -> Location | None:
    found = component(frames) or [f for f in frames if not f.module.startswith(_RUNTIME)]
    return found[-1].location if found else None


def waiting_at(task: asyncio.Task[Any]) -> Location | None:
    return locate(of_task(task))


def _package(frame: Frame) -> list[str]:
    parts = frame.module.split(".")
    return parts[:3] if parts[0] == "livekit" else parts[:1]
