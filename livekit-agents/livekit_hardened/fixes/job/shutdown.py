"""One job's shutdown: its deadlines, and running the application's code within them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from livekit.agents import AgentSession, CloseReason
from opentelemetry import trace

from ...aio import waiting
from ...aio.ledger import Ledger, Step
from ...aio.waiting import Task, now, wait_until
from ...runtime import budgets, telemetry
from ...runtime.logs import logger
from ...runtime.settings import default_budget
from ...session.api import close_report, teardown_budget
from ...session.state import call_of

in_sequence: ContextVar[Shutdown | None] = ContextVar("in_sequence", default=None)
"""Set in upstream's own shutdown sequence, and not in the application's code that it calls."""


class Shutdown:
    def __init__(self, session_end_timeout: float) -> None:
        self.sessions: dict[AgentSession[Any], None] = {}
        self.crashed = False
        self._loop = asyncio.get_running_loop()
        self._ledger = Ledger()
        self._ledger.begin_round()
        self._troubled = False
        self._patience = max(session_end_timeout, budgets.UNASKED_PATIENCE)
        self._session_end_unwind = session_end_timeout * budgets.SESSION_END_UNWIND_SHARE
        self._requested_at = self._callbacks_at = self._hurried_at = self._window = math.inf
        self._changed: asyncio.Future[None] = self._loop.create_future()

    @property
    def degraded(self) -> bool:
        reports = map(close_report, self.sessions)
        return self._troubled or any(report and report.degraded for report in reports)

    def note_request(self, window: float, *, hurry: bool) -> None:
        """The worker asks the job to end, and allows `window` seconds from its callbacks on."""
        self._window, self._requested_at = window, min(self._requested_at, now())
        if hurry:
            self._hurried_at = min(self._hurried_at, now())
        self._replan()

    def note_session(self, session: AgentSession[Any]) -> None:
        self.sessions[session] = None
        self._replan()

    def last_call(self) -> float:
        """When to stop waiting for anything. The worker kills the job `EXIT_TIME` later."""
        if self._window == math.inf:
            return self._callbacks_at + self._patience
        return max(self._requested_at, self._callbacks_at) + self._window

    async def run_entrypoint(self, entrypoint: Callable[[], Awaitable[None]]) -> None:
        step, task = self._start("entrypoint", entrypoint, "job_user_entrypoint")
        try:
            await self._wait(task, lambda: self._hurried(budgets.HURRIED_ENTRYPOINT_SHARE))
        finally:  # upstream cancels this task 15 s after the job has ended
            await self._stop(step, default_budget().finish, 2 * budgets.HURRIED_ENTRYPOINT_SHARE)
        if task.done() and not task.cancelled():
            task.result()

    async def close_session(self, session: AgentSession[Any], timeout: float) -> None:
        """The job's primary session. Its work gets upstream's `timeout`, and it then closes."""
        began, budget = now(), teardown_budget(session)
        ends = work_until = began + budgets.finish_in_job(budget, timeout)
        if call := call_of(session):
            ends += budget.close if budget.close < math.inf else budgets.DEFAULT_CLOSE
            call.hurry(work_until=work_until, closed_by=ends)
        closing = partial(session._aclose_impl, reason=CloseReason.JOB_SHUTDOWN)
        step, task = self._start("session close", closing)

        def until() -> float:  # it is bounded already, unless the teardown fix is off
            return min(ends, self._hurried(1.0)) + 2 * budgets.SLACK

        try:
            await self._wait(task, until)
        except asyncio.CancelledError:
            # Upstream's own timeout, which would let the report go ahead of the close.
            if now() < began + timeout - budgets.SLACK:
                raise
            await self._wait(task, until)
        await self._stop(step, 0)
        self._log_failure(step)
        if call:  # later aclose() calls share what is left of one budget
            call.hurry(work_until=math.inf, closed_by=began + budget.drain + budget.close)

    async def run_session_end(self, callback: Callable[[], Awaitable[None]]) -> None:
        step, task = self._start("on_session_end", callback)
        try:
            await wait_until([task])
        finally:  # upstream cancels this task after session_end_timeout
            await self._stop(step, min(default_budget().close, self._session_end_unwind))
            if step.outcome == "cancelled":
                self._log_failure(step)
        if not task.cancelled():
            task.result()  # upstream logs it, and marks its span

    async def release(self, name: str, close: Callable[[], Awaitable[None]]) -> None:
        """Close something of the job's own, within the `close` budget."""
        step, task = self._start(name, close)
        ends = now() + max(default_budget().close, budgets.DEFAULT_CLOSE)
        await self._wait(task, lambda: min(ends, self._hurried(1.0)))
        await self._stop(step, 0)
        self._log_failure(step)

    async def disconnect(self, disconnect: Callable[[], Awaitable[None]]) -> None:
        """Leaving the room uses the callbacks' time, so a slow one goes on beside them."""
        self._callbacks_at = now()  # upstream has just told the worker so
        self._replan()
        step, task = self._start("room disconnect", disconnect)
        await self._wait(
            task,
            lambda: (
                self._callbacks_at
                + min(self._window * budgets.DISCONNECT_SHARE, budgets.EXIT_GRACE)
            ),
        )
        if not task.done():
            step.note_wait()
            self._report(step, "did not finish in time")
        self._log_failure(step)

    async def run_callback(
        self, name: str, callback: Callable[[], Awaitable[None]], *, closes_session: bool
    ) -> None:
        """A session cancels its work at the last call, and then has yet to fire `close`."""
        step, task = self._start(f"shutdown callback {name}", callback)
        longer = budgets.LAST_CLOSE + 2 * budgets.SLACK if closes_session else 0.0
        try:
            await self._wait(task, lambda: self.last_call() + longer)
        finally:
            await self._stop(step, budgets.CALLBACK_UNWIND)
        self._log_failure(step)

    def _start(
        self, name: str, work: Callable[[], Awaitable[None]], task_name: str | None = None
    ) -> tuple[Step, Task]:
        """Run the application's code in a task that the shutdown can stop waiting for."""

        async def run() -> None:
            in_sequence.set(None)
            await work()

        step, task = Step(self._ledger, name), asyncio.create_task(run(), name=task_name or name)
        step.follow(task)
        return step, task

    async def _wait(self, task: Task, until: Callable[[], float]) -> None:
        while not task.done() and until() > now():
            await wait_until([task, self._changed], until(), first=True)

    async def _stop(self, step: Step, grace: float, hurried_share: float = math.inf) -> None:
        """Cancel the step if it is still running, and let it unwind for `grace` seconds."""
        if (task := step.task) is None or task.done():
            return
        step.note_cut()
        task.cancel()
        ends = now() + max(grace, budgets.REPEAT)
        await self._wait(task, lambda: min(ends, self._hurried(hurried_share)))
        if not task.done():
            step.note_wait()
            waiting.hold(task, step.name)
            self._report(step, "did not end when cancelled")

    def _log_failure(self, step: Step) -> None:
        if step.outcome == "cancelled":
            self._report(step, "ran out of time")
        elif step.outcome == "failed":
            self._report(step, "failed")

    def _report(self, step: Step, problem: str) -> None:
        self._troubled = True
        place = f", at {step.location}" if step.location else ""
        logger.error("job shutdown: %s %s%s", step.name, problem, place, exc_info=step.error)
        telemetry.record_step(step, "job_shutdown_step", trace.get_current_span())

    def _hurried(self, share: float) -> float:
        return self._hurried_at + share * self._window if share < math.inf else math.inf

    def _replan(self) -> None:
        last_call = self.last_call()
        work_until = min(self._hurried(budgets.HURRIED_WORK_SHARE), last_call)
        closed_by = min(
            self._hurried(budgets.HURRIED_SESSION_SHARE), last_call + budgets.LAST_CLOSE
        )
        for call in filter(None, map(call_of, self.sessions)):
            call.hurry(work_until=work_until, closed_by=closed_by)
        self._changed.set_result(None)
        self._changed = self._loop.create_future()
