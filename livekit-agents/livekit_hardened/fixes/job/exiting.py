"""After a job has delivered everything: its last spans, its exit code, and that it does exit."""

from __future__ import annotations

import asyncio
import functools
import math
import os
import threading
from types import SimpleNamespace
from typing import Any

from livekit.agents import JobExecutorType
from livekit.agents.ipc import job_proc_executor, job_proc_lazy_main, proc_client

from ...aio import waiting
from ...aio.stacks import name_of, waiting_at
from ...aio.waiting import now, wait_until
from ...patching import Patch
from ...runtime import budgets, telemetry
from ...runtime.logs import logger
from . import supervisor
from .shutdown import Shutdown

CRASHED = "job crashed"
"""Upstream's reason, unless the job had ended before its entrypoint raised."""

# Set as the job ends, in the thread that runs its loop.
_job = threading.local()


async def finish(job_proc: job_proc_lazy_main._JobProc, shutdown: Shutdown) -> None:
    end = job_proc._shutdown_fut
    crash = job_proc_lazy_main._ShutdownInfo(user_initiated=False, reason=CRASHED)
    _job.crashed = end.done() and not end.cancelled() and end.result() == crash
    _job.shutdown = shutdown
    exit_by = max(shutdown.last_call(), now()) + budgets.EXIT_TIME - budgets.SLACK
    if shutdown.degraded:  # a job process ends without running the exporters' exit handlers
        seconds = min(budgets.EXIT_GRACE, exit_by - budgets.SLACK - now())
        await asyncio.to_thread(telemetry.flush, seconds)

    if job_proc._executor_type == JobExecutorType.THREAD:
        if _job.crashed:
            supervisor.crashed_in_thread.add(job_proc._job_ctx.job.id)
        return
    # A thread may be at work until then. One that is blocked would keep the process alive.
    seconds = min(exit_by - now(), threading.TIMEOUT_MAX / 2)
    watchdog = threading.Timer(seconds, os._exit, [int(_job.crashed)])
    watchdog.daemon = True
    watchdog.start()


async def _wait_for_last_tasks(*tasks: asyncio.Task[Any], **_: Any) -> None:
    """In place of the `gather` with which upstream, having cancelled them, waits without limit."""
    shutdown: Shutdown | None = getattr(_job, "shutdown", None)
    left = shutdown.last_call() - now() if shutdown else math.inf
    seconds = budgets.UNASKED_PATIENCE if left == math.inf else max(left, budgets.CALLBACK_UNWIND)
    waited_for = [task for task in tasks if not waiting.is_held(task)]
    await wait_until(waited_for, now() + seconds)
    for task in (task for task in waited_for if not task.done()):
        name = f"task {name_of(task)}"
        logger.error("job shutdown: %s did not end when cancelled, at %s", name, waiting_at(task))
        waiting.hold(task, name)


def plan(patch: Patch) -> None:
    is_only_wait = patch.task_makers(proc_client).count("asyncio.gather") <= 1
    patch.check(is_only_wait, "proc_client has another gather")
    patch.stand_in_for_asyncio(proc_client, SimpleNamespace(gather=_wait_for_last_tasks))
    original = job_proc_lazy_main.proc_main

    @functools.wraps(original)
    def proc_main(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if getattr(_job, "crashed", False):
            raise SystemExit(1)

    # Both names: pickle looks the function up in the one, and checks it against the other.
    patch.assign(job_proc_lazy_main, "proc_main", proc_main)
    patch.assign(job_proc_executor, "proc_main", proc_main)
