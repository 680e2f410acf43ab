"""Ending tasks within a time limit, and holding on to those that will not end."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import Any

from . import waits

logger = logging.getLogger("livekit.agents.hardened")

_FIRST_PAUSE = 0.01  # between cancellations; it doubles

# A loop holds its tasks weakly. One entry per straggler, for as long as it lives.
_held: dict[asyncio.Task[Any], str] = {}


def cancel(task: asyncio.Task[Any]) -> None:
    try:
        task.cancel()
    except RecursionError:  # it waits, through others, for itself
        waits.interrupt(task, asyncio.CancelledError())


async def reap(
    tasks: Callable[[], Collection[asyncio.Task[Any]]],
    until: float,
    cancel: Callable[[asyncio.Task[Any]], object] = cancel,
) -> None:
    """Cancel the live `tasks()` again and again, until none is left or the loop time is `until`."""
    loop = asyncio.get_running_loop()
    pause, cancelled = _FIRST_PAUSE, set[asyncio.Task[Any]]()
    while alive := tasks():
        for task in alive:
            # After the first time: it may be willing to end, but waiting for a task that is not.
            if task not in cancelled or not waits.interrupt(task, asyncio.CancelledError()):
                cancel(task)
        cancelled.update(alive)
        left = until - loop.time()
        await asyncio.wait(alive, timeout=max(0.0, min(pause, left)))
        if left <= pause:
            return
        pause *= 2


def hold(task: asyncio.Task[Any], name: str) -> None:
    """Keep a task that outlived its time limit from being collected, and log how it ends."""
    if task not in _held:
        _held[task] = name
        task.add_done_callback(_log_end)


def is_held(task: asyncio.Task[Any]) -> bool:
    return task in _held


def _log_end(task: asyncio.Task[Any]) -> None:
    name = _held.pop(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("%s failed after its time limit had passed", name, exc_info=error)
    else:
        logger.debug("%s has ended", name)
