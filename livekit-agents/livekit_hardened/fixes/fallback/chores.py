"""The one owner of an adapter's background tasks: probes, and failed streams that are closing."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine, Iterable
from typing import Any

from ...cleanup import budgets, reaping, stacks
from ...settings import default_budget, logger
from ..session.call import Role
from ..session.ownership import current_claim

Task = asyncio.Task[Any]


def spawn(work: Coroutine[Any, Any, Any], name: str, *, part_of_request: bool = False) -> Task:
    """Start a task that ends with the session, if a session's task is starting it."""
    task = asyncio.create_task(work, name=name)
    if claim := current_claim():
        in_reply = part_of_request and claim.role is not Role.BACKGROUND
        claim.call.adopt(task, Role.SPEECH if in_reply else Role.BACKGROUND, name)
    return task


class Chores:
    def __init__(self) -> None:
        self._tasks: set[Task] = set()

    def keep(self, task: Task) -> Task:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def discard(self, closing: Task, wait: float) -> None:
        """Wait briefly for something to close, and then leave it."""
        self.leave(closing)
        await asyncio.wait([closing], timeout=wait)

    def leave(self, closing: Task) -> None:
        """Give something the `close` budget to end on its own."""
        timer = closing.get_loop().call_later(default_budget().close, _give_up, closing)
        self.keep(closing).add_done_callback(_log_failure)
        closing.add_done_callback(lambda _: timer.cancel())

    async def end(self, cancel: Iterable[Task] = ()) -> None:
        """Cancel those, and see every task end within the `close` budget or report it."""
        for task in cancel:
            task.cancel()
        await end_tasks(self._tasks)


async def end_tasks(tasks: Collection[Task]) -> None:
    """Wait for tasks that are on their way out. More may join `tasks` meanwhile."""

    def alive() -> list[Task]:
        return [task for task in tasks if not task.done()]

    await asyncio.sleep(0)  # as a rule, all that a cancelled task needs
    if not alive():
        return
    seconds = default_budget().close
    ends = asyncio.get_running_loop().time() + seconds
    await asyncio.wait(alive(), timeout=seconds - budgets.reaping_time(seconds))
    await reaping.reap(alive, ends)
    for task in alive():
        _report(task, "did not end when cancelled")


def _give_up(task: Task) -> None:
    _report(task, "did not finish in time")
    task.cancel()


def _report(task: Task, problem: str) -> None:
    if not reaping.is_held(task):
        logger.warning("%s %s, at %s", task.get_name(), problem, stacks.waiting_at(task))
        reaping.hold(task, task.get_name())


def _log_failure(task: Task) -> None:
    if not task.cancelled() and (error := task.exception()) and not reaping.is_held(task):
        logger.warning("%s failed", task.get_name(), exc_info=error)
