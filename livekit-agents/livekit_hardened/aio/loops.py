"""Keeping an event loop alive for work that its main task no longer waits for."""

from __future__ import annotations

import asyncio
from typing import Any


class _DeferredStop:
    """Stands in for one loop's `stop` method."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._stop = loop, loop.stop
        self._tasks: set[asyncio.Task[Any]] = set()
        self._asked = False
        self._replaced = vars(loop).get("stop")
        vars(loop)["stop"] = self

    def __call__(self) -> None:
        self._asked = True

    def wait_for(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if self._tasks:
            return
        del vars(self._loop)["stop"]
        if self._replaced is not None:
            vars(self._loop)["stop"] = self._replaced
        if self._asked:
            self._stop()


def keep_running_for(task: asyncio.Task[Any]) -> None:
    """Put off the loop's `stop()`, and so the end of `asyncio.run`, until `task` has ended.

    Shielding the task would not do: `asyncio.run` also cancels every task that it relies on.
    """
    loop = task.get_loop()
    stop = loop.stop
    (stop if isinstance(stop, _DeferredStop) else _DeferredStop(loop)).wait_for(task)
