"""Virtual time on a loop that is already running, such as pytest-asyncio's.

The clock jumps to the next timer whenever nothing but a timer can end a wait. While a task waits
for a thread, a socket or a child process, it runs at the real pace.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .patches import Patches
from .tasks import Trace, future_of, name_of

# An idle socket or queue looks like a slow one, so a wait that may be idle gets only this long.
PATIENCE = 2.0
_TICK = 1e-5  # for each pass of a busy loop, which would otherwise never reach its timers

_PRIMITIVES = tuple(f"asyncio.{name}" for name in ("tasks", "locks", "queues", "taskgroups"))
_ON_THE_LOOP = ("livekit.agents", "livekit.plugins.faults", "livekit_hardened")
# The one wait of upstream's for a thread of its own.
_RECORDER_CLOSE = ("livekit.agents.voice.recorder_io.recorder_io", "aclose")


class _Wait(NamedTuple):
    future: object
    real_until: float
    """On the real clock. Until then, the loop's clock may not jump."""
    outside: bool


class Clock:
    def __init__(self, is_work: Callable[[asyncio.Task[Any]], bool]) -> None:
        self.skipped: dict[str, None] = {}
        """The waits that the clock jumped past, though a thread or a socket might end them."""
        self._loop: Any = asyncio.get_running_loop()
        self._is_work = is_work
        self._now = self._loop.time()
        self._in_executor = 0
        self._waits: weakref.WeakKeyDictionary[asyncio.Task[Any], _Wait]
        self._waits = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        if not isinstance(self._loop, asyncio.SelectorEventLoop):
            return  # uvloop and Windows' default loop keep real time
        self._selector = self._loop._selector  # type: ignore[attr-defined]
        for task in asyncio.all_tasks():  # such as the idle servers of the test's fixtures
            self._waits[task] = _Wait(future_of(task), 0.0, False)
        patches.callback(self._carry_on)
        patches.assign(self._loop, "time", lambda: self._now)
        patches.wrap(self._selector, "select", self._select)
        patches.wrap(self._loop, "run_in_executor", self._run_in_executor)

    def _carry_on(self) -> None:
        """The loop may outlive the call, and its time must never go back."""
        loop, real_time = self._loop, type(self._loop).time
        ahead = self._now - real_time(loop)
        loop.time = lambda: real_time(loop) + ahead

    def _select(self, select: Callable[..., Any], timeout: float | None = None) -> Any:
        self._now += _TICK
        if timeout == 0:
            return select(0)
        if timeout is not None and (hold := self._hold()) <= 0:
            if not (ready := select(0)):
                self._now += timeout
            return ready
        began = time.monotonic()
        ready = select(None if timeout is None else min(timeout, hold))
        self._now += time.monotonic() - began
        return ready

    def _run_in_executor(self, original: Callable[..., Any], *args: Any) -> Any:
        future = original(*args)
        self._in_executor += 1
        future.add_done_callback(self._left_executor)
        return future

    def _left_executor(self, _: object) -> None:
        self._in_executor -= 1

    def _hold(self) -> float:
        """Real seconds for which the clock may not jump."""
        if self._in_executor:
            return math.inf
        if len(self._selector.get_map()) == 1 and not _other_threads():  # the loop's own pipe
            return 0.0
        now = time.monotonic()
        current = {task: self._wait_of(task, now) for task in asyncio.all_tasks(self._loop)}
        hold = max((wait.real_until for wait in current.values()), default=now) - now
        for task, wait in current.items():
            if hold <= 0 and wait.outside:
                self._waits[task] = wait._replace(outside=False)
                self.skipped[f"{name_of(task)} at {Trace.of_task(task).place}"] = None
        return hold

    def _wait_of(self, task: asyncio.Task[Any], now: float) -> _Wait:
        future, known = future_of(task), self._waits.get(task)
        if known is None or known.future is not future:
            patience = self._patience(task)
            known = self._waits[task] = _Wait(future, now + patience, patience > 0)
        return known

    def _patience(self, task: asyncio.Task[Any]) -> float:
        if type(future_of(task)) is not asyncio.Future:
            return 0.0  # a task or a gather, whose own waits are judged
        trace = Trace.of_task(task)
        waiting = trace.without(*_PRIMITIVES).steps
        if waiting and waiting[-1].is_in(*_RECORDER_CLOSE):
            return math.inf
        if not waiting or waiting[-1].package in _ON_THE_LOOP:
            return 0.0
        if trace.steps[-1].is_in("asyncio.tasks", "sleep"):
            return 0.0
        in_library = waiting[-1] not in trace.own
        return math.inf if in_library and self._is_work(task) else PATIENCE


def _other_threads() -> bool:
    """The default executor's threads are known to be idle."""
    ours = (threading.current_thread(), threading.main_thread())
    return any(t not in ours and not t.name.startswith("asyncio_") for t in threading.enumerate())
