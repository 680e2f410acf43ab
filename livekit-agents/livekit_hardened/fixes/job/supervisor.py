"""Inside the worker: tells a job how long it has, and reports a crashed one as failed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import os
import struct
import sys
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple

from livekit.agents import AgentServer
from livekit.agents.ipc import proto
from livekit.agents.ipc.job_executor import JobStatus
from livekit.agents.ipc.job_proc_executor import ProcJobExecutor
from livekit.agents.ipc.job_thread_executor import ThreadJobExecutor
from livekit.agents.utils import aio

from ...patching import Original, Patch, Slot
from ...runtime import budgets


class Terms(NamedTuple):
    window: float
    """The worker's `shutdown_process_timeout`."""
    hurry: bool
    """The worker's `drain_timeout` has run out while this job was shutting down."""


# The terms follow the request's own fields, where a job without this fix does not look.
_TRAILER = struct.Struct("!d?")
_sending: ContextVar[Terms | None] = ContextVar("sending", default=None)

crashed_in_thread: set[str] = set()
"""Job ids, each until its executor has read it. A job process uses its exit code instead."""


_terms = Slot[Terms]("terms")  # on an executor, and on the request that a job receives
terms_of = _terms.get


def _write_terms(self: proto.ShutdownRequest, b: io.BytesIO, *_: Any, **__: Any) -> None:
    if terms := _sending.get():
        b.write(_TRAILER.pack(*terms))


def _read_terms(self: proto.ShutdownRequest, b: io.BytesIO, *_: Any, **__: Any) -> None:
    if trailer := b.read(_TRAILER.size):
        _terms.set(self, Terms(*_TRAILER.unpack(trailer)))


async def _aclose(
    original: Original, self: ProcJobExecutor | ThreadJobExecutor, *args: Any, **kwargs: Any
) -> None:
    if (terms := _terms.get(self)) is None:
        terms = _terms.set(self, Terms(self._opts.close_timeout, hurry=False))
        self._opts.close_timeout += budgets.EXIT_TIME
    token = _sending.set(terms)
    closing = asyncio.ensure_future(original(self, *args, **kwargs))
    _sending.reset(token)
    try:
        # A drain that times out cancels this call. That must not reach the future on which the job
        # will answer: upstream would take it for answered, and kill a job that is still closing.
        await asyncio.shield(closing)
    except asyncio.CancelledError:
        _terms.set(self, terms._replace(hurry=True))
        raise


async def _read_messages(
    original: Original,
    self: ProcJobExecutor,
    ipc_ch: object,
    pong_timeout: aio.Sleep,
    *args: Any,
    **kwargs: Any,
) -> None:
    await original(self, ipc_ch, pong_timeout, *args, **kwargs)
    # The job has hung up, so no pong can come while its last tasks and threads finish.
    if self._shutting_down_fut.done():
        patience = max(self._session_end_timeout, budgets.UNASKED_PATIENCE)
        with contextlib.suppress(aio.SleepFinished):
            pong_timeout.reset(max(patience, self._opts.close_timeout) + 2 * budgets.EXIT_TIME)


_reading_exit_code = threading.Lock()


@functools.cache
def _serialize_polls() -> None:
    """Starting a job polls all the others, and of two threads that read an exit code one gets 255.

    The job would then be reported as failed. Only a worker needs these imports.
    """
    if sys.platform == "win32":
        return
    from multiprocessing.connection import wait
    from multiprocessing.popen_forkserver import Popen

    original = Popen.poll

    def poll(self: Popen, flag: int = os.WNOHANG) -> Any:
        if flag != os.WNOHANG and self.returncode is None:
            wait([self.sentinel])
        with _reading_exit_code:
            return original(self, os.WNOHANG)

    Popen.poll = poll  # type: ignore[method-assign, assignment]


async def _main_task(original: Original, self: ThreadJobExecutor, *args: Any, **kw: Any) -> None:
    await original(self, *args, **kw)
    # Older releases can drop the thread's last messages, and then wait for them for ever.
    for answer in (self._shutdown_ack_fut, self._shutting_down_fut):
        if not answer.done():
            answer.set_result(None)
    if self.running_job and self.running_job.job.id in crashed_in_thread:
        crashed_in_thread.remove(self.running_job.job.id)
        self._job_status = JobStatus.FAILED


def plan(patch: Patch) -> None:
    patch.after(proto.ShutdownRequest, "write", _write_terms)
    patch.after(proto.ShutdownRequest, "read", _read_terms)
    for executor in (ProcJobExecutor, ThreadJobExecutor):
        patch.uses(executor, "aclose", "ShutdownRequest", "_opts", "close_timeout")
        patch.wrap(executor, "aclose", _aclose)
    patch.wrap(ThreadJobExecutor, "_main_task", _main_task)
    patch.wrap(ProcJobExecutor, "_read_ipc_task", _read_messages)
    patch.before(AgentServer, "run", lambda *_, **__: _serialize_polls())
