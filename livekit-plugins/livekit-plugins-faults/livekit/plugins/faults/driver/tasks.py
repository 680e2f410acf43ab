"""The line at which a task waits or an error was raised, and ending tasks."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from livekit_hardened import Location

# These only carry the application's code: a message should never point at them.
_CARRIERS = {"asyncio", "contextlib", "livekit_hardened", "opentelemetry", "sentry_sdk", "wrapt"}
_UPSTREAM = "livekit.agents"
_WATCHER = f"{__package__}.work"  # it stands between upstream and each tool or hook


class Step(NamedTuple):
    module: str
    place: Location

    @property
    def package(self) -> str:
        """`livekit` is a namespace, so its packages have longer names."""
        depth = {"livekit.agents": 2, "livekit.plugins": 3}.get(_prefix(self.module, 2), 1)
        return _prefix(self.module, depth)

    def is_in(self, module: str, function: str) -> bool:
        return (self.module, self.place.function) == (module, function)


class Trace:
    """A chain of calls, outermost first."""

    def __init__(self, frames: Iterable[tuple[FrameType, int]]) -> None:
        self.steps = [
            Step(
                str(frame.f_globals.get("__name__")),
                Location(frame.f_code.co_filename, line, frame.f_code.co_name),
            )
            for frame, line in frames
            if frame.f_globals.get("__name__") != _WATCHER
        ]

    @classmethod
    def of_task(cls, task: asyncio.Task[Any]) -> Trace:
        return cls(() if task.done() else _suspended(task.get_coro()))

    @classmethod
    def of_error(cls, error: BaseException) -> Trace:
        return cls(traceback.walk_tb(error.__traceback__))

    def without(self, *prefixes: str) -> Trace:
        rest = Trace(())
        rest.steps = [step for step in self.steps if not step.module.startswith(prefixes)]
        return rest

    @property
    def own(self) -> list[Step]:
        """The steps in the package that upstream has called, and not in the libraries it uses."""
        outside = (step.package for step in self._telling if step.package != _UPSTREAM)
        package = next(outside, None)
        return [step for step in self.steps if step.package == package]

    @property
    def place(self) -> Location | None:
        """The last line of the application's or, failing that, of upstream's."""
        return next((step.place for step in reversed(self.own or self._telling)), None)

    @property
    def _telling(self) -> list[Step]:
        return [step for step in self.steps if step.package not in _CARRIERS]


def _prefix(module: str, depth: int) -> str:
    return ".".join(module.split(".")[:depth])


def _suspended(link: Any) -> Iterator[tuple[FrameType, int]]:
    if inspect.iscoroutine(link):
        frame, inner = link.cr_frame, link.cr_await
    elif inspect.isasyncgen(link):
        frame, inner = link.ag_frame, link.ag_await
    elif inspect.isgenerator(link):
        frame, inner = link.gi_frame, link.gi_yieldfrom
    else:  # such as the object behind `async for`, which holds its generator in no attribute
        held = gc.get_referents(link) if hasattr(link, "throw") else []
        frame, inner = None, next((item for item in held if _has_frame(item)), None)
    if frame is not None:
        yield frame, frame.f_lineno
    if inner is not None:
        yield from _suspended(inner)


def _has_frame(item: object) -> bool:
    return inspect.iscoroutine(item) or inspect.isasyncgen(item)


def name_of(task: asyncio.Task[Any]) -> str:
    return getattr(task.get_coro(), "__qualname__", None) or task.get_name()


def future_of(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """What it is waiting for. None if it is about to run."""
    return getattr(task, "_fut_waiter", None)


async def cancel_all(tasks: Callable[[], Collection[asyncio.Task[Any]]], seconds: float) -> None:
    """Over and over, since a task may catch a cancellation, or start another as it ends."""
    rounds = 20
    for _ in range(rounds):
        if not (left := tasks()):
            return
        for task in left:
            with contextlib.suppress(RecursionError):  # two tasks that await each other
                task.cancel()
        await asyncio.wait(left, timeout=seconds / rounds)
