"""The one way to wait for tasks, and the one way to stop them. Times are the event loop's."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from . import internals

Task = asyncio.Task[Any]

logger = logging.getLogger("livekit.agents.hardened")

_FIRST_PAUSE = 0.01  # between cancellations; it doubles

# A loop holds its tasks weakly. One entry per straggler, for as long as it lives.
_held: dict[Task, str] = {}


def now() -> float:
    try:
        return asyncio.get_running_loop().time()
    except RuntimeError:  # an application's unit test may have no loop
        return time.monotonic()


async def wait_until(
    futures: Collection[asyncio.Future[Any]], latest: float = math.inf, *, first: bool = False
) -> None:
    """Until all are done, or the `first` is, or the time is `latest`. It cancels nothing."""
    if futures:
        await asyncio.wait(
            futures,
            timeout=max(0.0, latest - now()) if latest < math.inf else None,
            return_when=asyncio.FIRST_COMPLETED if first else asyncio.ALL_COMPLETED,
        )


class Alarm:
    """For a task that looks at its state, sleeps, and looks again."""

    def __init__(self) -> None:
        self._is_rung = False
        self._sleep: asyncio.Future[None] | None = None

    def ring(self, _: object = None) -> None:
        """End the present sleep, or the next."""
        self._is_rung = True
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    async def sleep_until(self, latest: float) -> float:
        """Returns by how much it overslept, as when the event loop was blocked."""
        loop, timer = asyncio.get_running_loop(), None
        try:
            if not self._is_rung:
                timer = loop.call_at(latest, self.ring) if latest < math.inf else None
                self._sleep = loop.create_future()
                await self._sleep
        finally:
            self._is_rung, self._sleep = False, None
            if timer:
                timer.cancel()
        return loop.time() - latest


def start(work: Coroutine[Any, Any, Any], name: str) -> Task:
    """A task that has not begun when this returns, even if the loop's task factory is eager."""
    return asyncio.Task(work, name=name)


def cancel(task: Task) -> None:
    try:
        task.cancel()
    except RecursionError:  # it waits, through others, for itself
        internals.interrupt(task, asyncio.CancelledError())


async def stop(
    alive: Callable[[], Collection[Task]],
    latest: float,
    *,
    unwind_until: float,
    cancel: Callable[[Task], object] = cancel,
) -> None:
    """Let tasks end by themselves for a while, and then cancel them again and again."""
    await wait_until(alive(), unwind_until)
    pause, cancelled = _FIRST_PAUSE, set[Task]()
    while tasks := alive():
        for task in tasks:
            # After the first time: it may be willing to end, but waiting for a task that is not.
            if task not in cancelled or not internals.interrupt(task, asyncio.CancelledError()):
                cancel(task)
        cancelled.update(tasks)
        again_at = now() + pause
        await wait_until(tasks, min(again_at, latest))
        if latest <= again_at:
            return
        pause *= 2


def hold(task: Task, name: str) -> None:
    """Keep a task that outlived its time limit from being collected, and log how it ends."""
    if task not in _held:
        _held[task] = name
        task.add_done_callback(_log_end)


def is_held(task: Task) -> bool:
    return task in _held


def _log_end(task: Task) -> None:
    name = _held.pop(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("%s failed after its time limit had passed", name, exc_info=error)
    else:
        logger.debug("%s has ended", name)
