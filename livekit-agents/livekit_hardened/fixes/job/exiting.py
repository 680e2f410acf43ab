"""After a job has delivered everything: its last spans, its exit code, and that it does exit."""

from __future__ import annotations

import asyncio
import functools
import math
import os
import threading
from typing import Any

from livekit.agents import JobExecutorType
from livekit.agents.ipc import job_proc_executor, job_proc_lazy_main, proc_client

from ... import budgets, telemetry
from ...aio import reaping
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
    exit_by = max(shutdown.last_call(), loop.time()) + budgets.EXIT_TIME - budgets.SLACK
    if shutdown.degraded:  # a job process ends without running the exporters' exit handlers
        seconds = min(budgets.EXIT_GRACE, exit_by - budgets.SLACK - loop.time())
        await asyncio.to_thread(telemetry.flush, seconds)

    if job_proc._executor_type == JobExecutorType.THREAD:
        if shutdown.crashed:
            supervisor.crashed_in_thread.add(job_proc._job_ctx.job.id)
        return
    # A thread may be at work until then. One that is blocked would keep the process alive.
    seconds = min(exit_by - loop.time(), threading.TIMEOUT_MAX / 2)
    watchdog = threading.Timer(seconds, os._exit, [int(shutdown.crashed)])
    watchdog.daemon = True
    watchdog.start()


async def _wait_for_last_tasks(*tasks: asyncio.Task[Any], **_: Any) -> None:
    """In place of the `gather` with which upstream, having cancelled them, waits without limit."""
    shutdown: Shutdown | None = getattr(_job, "shutdown", None)
    left = shutdown.last_call() - asyncio.get_running_loop().time() if shutdown else math.inf
    seconds = budgets.UNASKED_PATIENCE if left == math.inf else max(left, budgets.CALLBACK_UNWIND)
    if not (waited_for := [task for task in tasks if not reaping.is_held(task)]):
        return
    for task in (await asyncio.wait(waited_for, timeout=seconds))[1]:
        name = f"task {name_of(task)}"
        logger.error("job shutdown: %s did not end when cancelled, at %s", name, waiting_at(task))
        reaping.hold(task, name)


class _Asyncio:
    gather = staticmethod(_wait_for_last_tasks)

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
