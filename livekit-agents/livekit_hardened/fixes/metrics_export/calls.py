"""Counts each call as it starts, and once more if it fails. Neither waits for a close to end."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from livekit.agents import AgentSession, CloseReason, get_job_context
from livekit.agents.ipc.job_proc_executor import ProcJobExecutor
from livekit.agents.ipc.job_proc_lazy_main import _JobProc, _ShutdownInfo

from ...patching import Original, Patch, Slot
from ...runtime import metrics
from ...session import lifecycle
from ...session.call import Call
from ...session.record import Record
from ...session.state import call_of

_CRASHED = "job crashed"


@dataclass
class _Count:
    started: bool = False
    ending: bool = False
    failed: bool = False

    def start(self) -> None:
        self.started = True
        metrics.CALLS.record()

    def fail(self, cause: str) -> None:
        if not self.failed:
            self.failed = True
            metrics.FAILED_CALLS.record(cause=cause)


_latest_in_job = Slot[_Count]("latest_count")


def _note_start(call: Call) -> None:
    if not (count := call.part(_Count)).started:
        count.start()
        if context := get_job_context(required=False):
            _latest_in_job.set(context, count)


def _note_close(close: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    """The first request gives the close its reason."""
    if (call := call_of(self)) and not (count := call.part(_Count)).ending:
        count.ending = True
        if call.part(Record).in_outage:
            count.fail("outage")
        elif kwargs.get("reason") is CloseReason.ERROR:
            count.fail("error")
    return close(self, *args, **kwargs)


def _watch_for_crash(self: _JobProc, *_: Any, **__: Any) -> None:
    def note_end(end: asyncio.Future[_ShutdownInfo]) -> None:
        if not end.cancelled() and end.result() == _ShutdownInfo(False, _CRASHED):
            count = _latest_in_job.get(self._job_ctx) or _Count()
            if not count.started:  # it had a caller all the same
                count.start()
            count.fail("crash")

    self._shutdown_fut.add_done_callback(note_end)


async def _supervise(original: Original, self: ProcJobExecutor, *args: Any, **kw: Any) -> None:
    """In the worker, since a process that a signal ends can count nothing."""
    await original(self, *args, **kw)
    if self.running_job and (self.exitcode or 0) < 0:
        metrics.FAILED_CALLS.record(cause="killed")


def plan(patch: Patch) -> None:
    lifecycle.on_start(patch, _note_start)
    patch.takes(AgentSession, "_aclose_impl", "reason")
    lifecycle.around_close(patch, _note_close, innermost=False)
    patch.uses(_JobProc, None, _CRASHED)
    patch.after(_JobProc, "_start_job", _watch_for_crash)
    patch.wrap(ProcJobExecutor, "_supervise_task", _supervise)
