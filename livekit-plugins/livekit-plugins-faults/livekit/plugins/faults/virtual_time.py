"""An event loop whose clock jumps ahead whenever every task is waiting."""

from __future__ import annotations

import asyncio
import contextlib
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")

_CLEAN_UP_SECONDS = 1.0


class _Selector(selectors.DefaultSelector):
    now = 0.0
    threads = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        wait = timeout if self.threads or timeout is None else 0
        ready = super().select(wait)
        if not ready and timeout:
            self.now += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Selector()
        super().__init__(self._clock)
        self._clock_resolution = 1e-6  # a float this large cannot add a nanosecond for ever

    def time(self) -> float:
        return self._clock.now

    def run_in_executor(self, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        # Work in a thread takes real time, so the clock must not jump past it.
        future: asyncio.Future[Any] = super().run_in_executor(*args)
        self._clock.threads += 1
        future.add_done_callback(self._thread_done)
        return future

    def _thread_done(self, _: object) -> None:
        self._clock.threads -= 1


def _run_until(loop: asyncio.AbstractEventLoop, work: asyncio.Future[Any], seconds: float) -> None:
    timer = loop.call_later(seconds, loop.stop)
    work.add_done_callback(lambda _: timer.cancelled() or loop.stop())
    try:
        loop.run_forever()
    finally:
        timer.cancel()


def run(main: Coroutine[Any, Any, _T], *, timeout: float = 3600, virtual_time: bool = True) -> _T:
    """Like `asyncio.run`, but on virtual time, and it returns even if a task will not die.

    Raises `TimeoutError` after `timeout` seconds of the loop's clock. Sockets and child processes
    need `virtual_time=False`.
    """
    loop = _Loop() if virtual_time else asyncio.new_event_loop()
    try:
        task = loop.create_task(main)
        _run_until(loop, task, timeout)
        if not task.done():
            raise TimeoutError(f"still waiting after {timeout:g} s: {task!r}")
        return task.result()
    finally:
        if left := asyncio.all_tasks(loop):
            for other in left:
                with contextlib.suppress(RecursionError):  # it waits, through others, for itself
                    other.cancel()
            _run_until(loop, asyncio.gather(*left, return_exceptions=True), _CLEAN_UP_SECONDS)
        loop.close()
