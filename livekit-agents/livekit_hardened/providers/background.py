"""The one owner of an adapter's background tasks: probes, and failed streams that are closing."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

from ..aio import stacks, waiting
from ..aio.waiting import Task, now, stop, wait_until
from ..runtime import budgets
from ..runtime.logs import logger
from ..runtime.settings import default_budget
from ..session.call import current_claim
from ..session.ownership import spawn_for
from ..session.tasks import Role
from . import limits


def spawn(work: Coroutine[Any, Any, Any], name: str, role: Role = Role.BACKGROUND) -> Task:
    """Start a task that ends with the session, if a session's task is starting it."""
    claim = current_claim()
    if claim and role is Role.SPEECH and claim.role in (Role.BACKGROUND, Role.PROBE):
        role = Role.BACKGROUND  # no reply is waiting for it
    return spawn_for((claim.call, role, name) if claim else None, work, name=name)


class BackgroundTasks:
    def __init__(self) -> None:
        self._probes: dict[Task, str] = {}
        self._closing: dict[Task, str] = {}

    def keep_probe(self, task: Task, name: str) -> None:
        self._probes[task] = name
        task.add_done_callback(self._probes.pop)

    def finish_in_background(self, task: Task, name: str, *, may_fail: bool = False) -> None:
        """Let something that is closing or unwinding end by itself, up to a limit."""

        def give_up() -> None:
            _report(task, name, "did not finish in time")
            task.cancel()

        def forget(_: Task) -> None:
            timer.cancel()
            del self._closing[task]
            error = None if task.cancelled() else task.exception()
            if error and not (may_fail or waiting.is_held(task)):
                logger.warning("%s failed", name, exc_info=error)

        if task not in self._closing:
            timer = task.get_loop().call_later(limits.BACKGROUND_CLOSE, give_up)
            self._closing[task] = name
            task.add_done_callback(forget)

    async def end(self) -> None:
        """Wait a while for everything. Probes that go on are cancelled; closes are left to it."""
        ends = now() + _patience()
        await end_tasks(self._probes)
        await wait_until([task for task in self._closing if not waiting.is_held(task)], ends)


async def end_tasks(names: Mapping[Task, str]) -> None:
    """Wait for tasks that have been cancelled. More may join `names` meanwhile."""

    def alive() -> list[Task]:
        return [task for task in names if not task.done()]

    await asyncio.sleep(0)  # as a rule, all that a cancelled task needs
    if not alive():
        return
    seconds = _patience()
    ends = now() + seconds
    await stop(alive, ends, unwind_until=ends - budgets.reaping_time(seconds))
    for task in alive():
        _report(task, names[task], "did not end when cancelled")


def _patience() -> float:
    """This runs in mid-call too, where a short budget for a session's close has no say."""
    return max(default_budget().close, budgets.DEFAULT_CLOSE)


def _report(task: Task, name: str, problem: str) -> None:
    if not waiting.is_held(task):
        logger.warning("%s %s, at %s", name, problem, stacks.waiting_at(task))
        waiting.hold(task, name)
