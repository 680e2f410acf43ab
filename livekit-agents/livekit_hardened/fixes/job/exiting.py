"""After a job has delivered everything: its last spans, its exit code, and that it does exit."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any

from livekit.agents import JobExecutorType
from livekit.agents.ipc import job_proc_executor, job_proc_lazy_main, proc_client

from ... import budgets, telemetry
from ...aio import reaping
from ...aio.report import Location
from ...aio.stacks import name_of, waiting_at
from ...patching import Patch
from ...seams import source_of, upstream_is_at_least
from ...settings import logger
from . import supervisor
from .shutdown import Shutdown

# Set as the job ends, in the thread that runs its loop.
_job = threading.local()


async def finish(job_proc: job_proc_lazy_main._JobProc, shutdown: Shutdown) -> None:
    loop = asyncio.get_running_loop()
    _job.shutdown = shutdown

    def time_left(at_most: float) -> float:
        return max(0.0, min(at_most, shutdown.kill_at() - 2 * budgets.SLACK - loop.time()))

    if shutdown.degraded:  # a job process ends without running the exporters' exit handlers
        await asyncio.to_thread(telemetry.flush, time_left(budgets.EXIT_GRACE))

    if job_proc._executor_type == JobExecutorType.THREAD:
        if shutdown.crashed:
            supervisor.crashed_in_thread.add(job_proc._job_ctx.job.id)
        return
    # A blocked thread would keep the process alive. After a healthy shutdown it may be at work.
    patience = budgets.EXIT_GRACE
    if not shutdown.degraded:
        patience = min(
            shutdown.last_call() + budgets.MAX_EXIT - loop.time(), threading.TIMEOUT_MAX / 2
        )
    seconds = time_left(patience) + budgets.SLACK
    watchdog = threading.Timer(seconds, os._exit, [int(shutdown.crashed)])
    watchdog.daemon = True
    watchdog.start()


def _gather_last_tasks(*tasks: asyncio.Task[Any], **_: Any) -> Coroutine[Any, Any, None]:
    """In place of the `gather` with which upstream, having cancelled them, waits without limit."""
    return _wait_for_last_tasks(
        {task: waiting_at(task) for task in tasks if not reaping.is_held(task)}
    )


async def _wait_for_last_tasks(cancelled_at: dict[asyncio.Task[Any], Location | None]) -> None:
    loop, shutdown = asyncio.get_running_loop(), getattr(_job, "shutdown", None)
    grace_ends = ends = loop.time() + budgets.EXIT_GRACE
    if shutdown is not None:
        last_call = max(shutdown.last_call(), loop.time()) + budgets.CALLBACK_UNWIND
        ends = min(grace_ends, last_call) if shutdown.degraded else last_call
    while (alive := [task for task in cancelled_at if not task.done()]) and loop.time() < ends:
        # One that has moved on is cleaning up. One that is back where it was has ignored us.
        if loop.time() >= grace_ends and all(waiting_at(t) == cancelled_at[t] for t in alive):
            break
        await asyncio.wait(alive, timeout=budgets.REPEAT)
    for task in alive:
        name = f"task {name_of(task)}"
        logger.error("job shutdown: %s did not end when cancelled, at %s", name, waiting_at(task))
        reaping.hold(task, name)


class _Asyncio:
    gather = staticmethod(_gather_last_tasks)

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)


def plan(patch: Patch) -> None:
    if upstream_is_at_least("1.8.6"):
        patch.uses(proc_client._ProcClient, "run", "asyncio", "gather")
    # Ours is only for that one wait.
    patch.check(source_of(proc_client).count("gather(") <= 1, "proc_client has another gather")
    patch.assign(proc_client, "asyncio", _Asyncio())
    original = job_proc_lazy_main.proc_main

    @functools.wraps(original)
    def proc_main(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if hasattr(_job, "shutdown") and _job.shutdown.crashed:
            raise SystemExit(1)

    # Both names: pickle looks the function up in the one, and checks it against the other.
    patch.assign(job_proc_lazy_main, "proc_main", proc_main)
    patch.assign(job_proc_executor, "proc_main", proc_main)
