"""Seeing and breaking waits in ways that asyncio has no public call for.

The only module that reads asyncio's private fields: a task's `_fut_waiter`, a future's
`_callbacks` and a lock's `_waiters`.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    awaited: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    return awaited


def interrupt(
    task: asyncio.Task[Any], error: BaseException, otherwise: Callable[[], object] | None = None
) -> bool:
    """Raise `error` at the wait that the task is in now, and leave what it awaits alone.

    `Task.cancel` hands the cancellation to the awaited task, and so hangs if that one will not
    die. Returns False, having done nothing, if `task` is about to run anyway. If the wait gets its
    result before the next turn of the loop, `otherwise` is called in place of raising.
    """
    if (awaited := awaited_by(task)) is None or not (wakers := _wakers(task, awaited)):
        return False
    wake, context = wakers[0]

    # All in one step, so that nothing can happen to a task that is between two waits.
    def deliver() -> None:
        if any(current is wake for current, _ in _callbacks(awaited)):  # each wait has its own
            awaited.remove_done_callback(wake)
            awaited.add_done_callback(_retrieve)
            failed = task.get_loop().create_future()
            failed.set_exception(error)
            context.run(wake, failed)
        elif otherwise is not None and awaited.done() and not awaited.cancelled():
            otherwise()

    task.get_loop().call_soon(deliver)
    return True


def on_cancel(task: asyncio.Task[Any], callback: Callable[[], object]) -> None:
    """Tells a cancellation of `task` from one of what it awaits, which Python 3.10 cannot."""

    def cancel(*args: Any, **kwargs: Any) -> bool:
        callback()
        return type(task).cancel(task, *args, **kwargs)

    task.cancel = cancel  # type: ignore[method-assign]
    task.add_done_callback(lambda _: delattr(task, "cancel"))


def context_of(task: asyncio.Task[Any]) -> contextvars.Context | None:
    """The context of a task that is waiting. `Task.get_context` needs Python 3.12."""
    if (awaited := awaited_by(task)) is None:
        return None
    return next((context for _, context in _wakers(task, awaited)), None)


def _wakers(task: asyncio.Task[Any], awaited: asyncio.Future[Any]) -> list[Any]:
    return [entry for entry in _callbacks(awaited) if getattr(entry[0], "__self__", None) is task]


def _callbacks(future: asyncio.Future[Any]) -> list[Any]:
    return future._callbacks or []


def _retrieve(future: asyncio.Future[Any]) -> None:
    # An abandoned gather ends with CancelledError as its exception, and asyncio would log that.
    if not isinstance(future, asyncio.Task) and not future.cancelled():
        future.exception()


def is_awaited(task: asyncio.Task[Any], by: Callable[[asyncio.Task[Any]], bool]) -> bool:
    """Whether `task`, or a task that waits for it at any remove, satisfies `by`."""
    seen: set[asyncio.Future[Any]] = set()
    queue: list[asyncio.Future[Any]] = [task]
    while queue:
        future = queue.pop()
        if future in seen or future.done():
            continue
        seen.add(future)
        if isinstance(future, asyncio.Task) and by(future):
            return True
        for callback, _ in _callbacks(future):
            queue.extend(held for held in _woken_by(callback) if isinstance(held, asyncio.Future))
    return False


def _woken_by(callback: Any) -> Iterator[object]:
    bound = getattr(callback, "__self__", None)
    yield bound  # a plain await
    yield getattr(bound, "_on_completed_fut", None)  # TaskGroup
    if isinstance(callback, functools.partial):  # wait_for, cancel_and_wait
        yield from callback.args
    elif str(getattr(callback, "__module__", "")).startswith("asyncio."):  # gather, shield, wait
        with contextlib.suppress(AttributeError, ValueError):  # no function, or an empty cell
            cells = zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
            held = {name: cell.cell_contents for name, cell in cells}
            # A wait for the first of several may end without this one.
            if held.get("return_when") != asyncio.FIRST_COMPLETED or held.get("counter") == 1:
                yield from held.values()


def break_lock(lock: Any) -> None:
    """Let everyone through an `asyncio.Lock` whose holder may never release it, for good."""

    async def acquire() -> bool:
        return True

    if lock.locked():
        lock.acquire, lock.release = acquire, lambda: None
        for waiter in lock._waiters or ():
            if not waiter.done():
                waiter.set_result(True)
