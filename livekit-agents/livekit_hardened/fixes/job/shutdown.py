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
from ...aio.waiting import Alarm, Task, now
from ...runtime import budgets, telemetry
from ...runtime.logs import logger
from ...runtime.settings import default_budget
from ...session.api import close_report, teardown_budget
from ...session.state import call_of

Work = Callable[[], Awaitable[None]]

in_sequence: ContextVar[Shutdown | None] = ContextVar("in_sequence", default=None)
"""Set in upstream's own shutdown sequence, and not in the application's code that it calls."""


class Shutdown:
    def __init__(self, session_end_timeout: float) -> None:
        self.sessions: dict[AgentSession[Any], None] = {}
        self._ledger = Ledger()
        self._ledger.begin_round()
        self._troubled = False
        self._patience = max(session_end_timeout, budgets.UNASKED_PATIENCE)
        self._session_end_unwind = session_end_timeout * budgets.SESSION_END_UNWIND_SHARE
        self._requested_at = self._callbacks_at = self._hurried_at = self._window = math.inf
        self._alarms: list[Alarm] = []  # one or two for each step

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

    async def run_entrypoint(self, entrypoint: Work) -> None:
        """Upstream cancels this 15 s after the job has ended."""
        step, task = self._start("entrypoint", entrypoint, "job_user_entrypoint")
        share = budgets.HURRIED_ENTRYPOINT_SHARE
        await self._limit(step, lambda: self._hurried(share), default_budget().finish, 2 * share)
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
        step, _ = self._start("session close", closing)

        def until() -> float:  # it is bounded already, unless the teardown fix is off
            return min(ends, self._hurried(1.0)) + 2 * budgets.SLACK

        try:
            await self._wait(step, until)
        except asyncio.CancelledError:
            # Upstream's own timeout, which would let the report go ahead of the close.
            if now() < began + timeout - budgets.SLACK:
                raise
        await self._limit(step, until)
        self._log_failure(step)
        if call:  # later aclose() calls share what is left of one budget
            call.hurry(work_until=math.inf, closed_by=began + budget.drain + budget.close)

    async def run_session_end(self, callback: Work) -> None:
        """Upstream cancels this after `session_end_timeout`."""
        step, task = self._start("on_session_end", callback)
        unwind = min(default_budget().close, self._session_end_unwind)
        try:
            await self._limit(step, lambda: math.inf, unwind)
        finally:
            if step.outcome == "cancelled":
                self._log_failure(step)
        if not task.cancelled():
            task.result()  # upstream logs it, and marks its span

    async def close_host(self, close: Work) -> None:
        step, _ = self._start("session host", close)
        ends = now() + max(default_budget().close, budgets.DEFAULT_CLOSE)
        await self._limit(step, lambda: min(ends, self._hurried(1.0)))
        self._log_failure(step)

    async def disconnect(self, disconnect: Work) -> None:
        """Leaving the room uses the callbacks' time, so a slow one goes on beside them."""
        began = self._callbacks_at = now()  # upstream has just told the worker so
        self._replan()
        step, _ = self._start("room disconnect", disconnect)
        await self._wait(
            step, lambda: began + min(self._window * budgets.DISCONNECT_SHARE, budgets.EXIT_GRACE)
        )
        if step.running:
            step.note_wait()
            self._report(step, "did not finish in time")
        self._log_failure(step)

    async def run_callback(self, callback: Work, *, name: str, closes_session: bool) -> None:
        """A session cancels its work at the last call, and then has yet to fire `close`."""
        step, _ = self._start(f"shutdown callback {name}", callback)
        longer = budgets.LAST_CLOSE + 2 * budgets.SLACK if closes_session else 0.0
        await self._limit(step, lambda: self.last_call() + longer, budgets.CALLBACK_UNWIND)
        self._log_failure(step)

    def _start(self, name: str, work: Work, task_name: str | None = None) -> tuple[Step, Task]:
        """Run the application's code in a task that the shutdown can stop waiting for."""

        async def run() -> None:
            in_sequence.set(None)
            await work()

        step, task = Step(self._ledger, name), asyncio.create_task(run(), name=task_name or name)
        step.follow(task)
        return step, task

    async def _wait(self, step: Step, until: Callable[[], float]) -> None:
        """Each request of the worker's can move the time."""
        self._alarms.append(alarm := Alarm())
        if step.task:
            step.task.add_done_callback(alarm.ring)
        while step.running and until() > now():
            await alarm.sleep_until(until())

    async def _limit(
        self, step: Step, until: Callable[[], float], unwind: float = 0.0, share: float = math.inf
    ) -> None:
        """Wait, then cancel the step. Only once, unlike `stop`: its clean-up may be slow work."""
        try:
            await self._wait(step, until)
        finally:
            if (task := step.task) and step.running:
                step.note_cut()
                waiting.cancel(task)
                ends = now() + max(unwind, budgets.REPEAT)
                await self._wait(step, lambda: min(ends, self._hurried(share)))
                if step.running:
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
        for alarm in self._alarms:
            alarm.ring()
