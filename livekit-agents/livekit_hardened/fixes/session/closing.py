"""One close of a session, and its retries."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

from livekit.agents import CloseEvent
from opentelemetry import trace

from ... import telemetry
from ...cleanup import budgets, reaping, waits
from ...cleanup.report import CloseReport
from ...sessions import teardown_budget
from . import activities, resources
from .call import Call, Role, Task
from .playout import playout_of
from .releases import own, releasing
from .streams import silence_streams


class Close:
    """Runs in a task of its own, so that it outlives a caller that is cancelled."""

    def __init__(
        self, call: Call, upstream: Callable[[], Awaitable[None]], request: dict[str, Any]
    ) -> None:
        self._call, self._upstream, self._request = call, upstream, request
        self._loop = asyncio.get_running_loop()
        self._spent = 0.0
        self._timers: list[asyncio.TimerHandle] = []

    def begin(self) -> None:
        """Start the close, or a retry of what it left."""
        call = self._call
        self._budget = teardown_budget(call.session)
        self._started = call.closing_since = self._loop.time()
        self._ends_at = math.inf
        self._out_of_drain = False
        self._claimed = asyncio.Event()
        call.ledger.round += 1
        report_before = call.report
        call.report = functools.partial(self._report, finished=False)
        call.closer = asyncio.create_task(self._run(), name="livekit_hardened.close")
        call.adopt(call.closer, Role.BACKGROUND)
        self._claimed.set()

        def undo_if_never_run(task: Task) -> None:
            if call.closer is task:  # cancelled before its first step
                call.closer, call.report = None, report_before
                call.ledger.round -= 1

        call.closer.add_done_callback(undo_if_never_run)

    async def _run(self) -> None:
        await self._claimed.wait()  # waits only under an eager task factory
        call, retry = self._call, self._call.ledger.round > 1
        call.deadline.leave_enclosing()  # the caller may be inside start()
        before = {step: step.attempts for step in call.ledger.steps if retry}
        try:
            if retry:
                self._retry()
            else:
                await self._close()
            await self._release_the_rest()
        finally:
            for timer in self._timers:
                timer.cancel()
            self._timers.clear()
            for task in call.tasks():
                reaping.hold(task, call.blame(task, always=True)[0].name)
            call.closer = call.on_limit = None
            call.cancelled.clear()
            call.deadline.at = math.inf
            report = self._report(finished=True)
            self._spent = report.duration
            call.report = lambda: report
        steps = [step for step in call.ledger.steps if step.attempts != before.get(step)]
        span = call.span or trace.get_current_span()
        telemetry.record_close(report, steps, self._started, span, retry=retry)

    async def _close(self) -> None:
        call, session = self._call, self._call.session
        for task in call.tasks(Role.WORK):
            call.follow_if_named(task)
        self._watch_drain()

        through = await self._run_upstream()
        if not call.announced:
            # Upstream gave up half-way, or did nothing since start() never finished.
            session._closing = True
            await self._finish_activities(interrupt=not self._request.get("drain"))
            session._started, session._activity, session._next_activity = False, None, None
            resources.enrol_session(call)
            with releasing(call, session), call.step("detach"):
                resources.detach_io(session)
            session._started = True
            through = await self._run_upstream()
        session._started = False
        if not call.announced:
            reason, error = self._request["reason"], self._request.get("error")
            session.emit("close", CloseEvent(reason=reason, error=error))
        for step in () if through else resources.enrol_session(call):
            if step.due:
                call.start_release(step)

        if through and not call.forced:
            for task in activities.tools_of_open_toolsets(call):
                call.disown(task)
        for activity in filter(activities.awaits_result, call.activities):
            # Replaced by a handoff, so upstream's close missed it; a tool still awaits it.
            with contextlib.suppress(Exception):
                activity.agent.cancel()
        await self._wait_for(call.tasks(Role.WORK), 0.25)
        await self._finish_activities(interrupt=True)

    async def _run_upstream(self) -> bool:
        call, through = self._call, False
        resources.enrol_session(call)
        with (
            releasing(call, call.session),
            call.step("close session", budgets.UPSTREAM_SHARE),
        ):
            await self._upstream()
            through = True
        return through

    async def _finish_activities(self, *, interrupt: bool) -> None:
        for activity in self._call.open_activities():
            if interrupt:
                activities.interrupt_speech(activity)
            await activities.finish(self._call, activity)

    def _retry(self) -> None:
        call = self._call
        for step in call.ledger.running():
            step.attempts += 1
            if step.task is not None:
                call.cancel(step.task)

    async def _release_the_rest(self) -> None:
        call = self._call
        call.on_limit = self._set_deadline
        self._set_deadline()  # the work is over, so `drain` has no further say
        # Nothing reads from these any more. In a healthy close there are none, as a rule.
        self._cancel_once(call.tasks(), blame=call.forced)
        await self._wait_for(call.tasks(), 0.25)

        while call.left_over:
            old = call.left_over.popleft()
            own(call, old.target, old.name, inline=True)
        for step in [step for step in call.ledger.steps | call.owned if step.due]:
            call.start_release(step)
        with call.deadline.share(1.0):
            while tasks := call.tasks():
                await asyncio.wait(tasks)

        if call.tasks():
            silence_streams(call)
            await reaping.reap(call.tasks, self._ends_at, self._cut)
        if call.session._activity_lock.locked():  # by a task that will not die
            call.session._activity_lock = asyncio.Lock()

    async def _wait_for(self, tasks: list[Task], fraction: float) -> None:
        if tasks:
            with self._call.deadline.share(fraction):
                await asyncio.wait(tasks)

    def _watch_drain(self) -> None:
        call, output = self._call, self._call.session.output.audio
        playout = playout_of(output) if output and self._request.get("drain") else None
        played_before = playout.played() if playout else 0.0

        def check() -> None:
            if self._out_of_drain:
                self._set_deadline()
                return
            played = playout.played() - played_before if playout else 0.0
            drain_ends = self._started + self._budget.drain
            drain_ends += min(played, budgets.MAX_PLAYOUT_CREDIT)
            if call.limit < math.inf:  # releasing gets its budget, or else half of what there is
                there_is = call.limit - max(self._started, call.limited_at)
                reserved = min(self._budget.close, there_is / 2)
                drain_ends = min(drain_ends, call.limit - reserved)
            left = drain_ends - self._loop.time()
            if left < 0.001:
                self._force()
            elif left < math.inf:
                self._later(max(left, budgets.REPEAT) if played else left, check)

        call.on_limit = check
        self._later(0, check)

    def _force(self) -> None:
        """The drain budget has run out: cancel the work, and stop waiting without limit."""
        call = self._call
        call.forced = call.session._closing = self._out_of_drain = True
        for step in call.ledger.running():
            step.note_wait()
        work = call.tasks(Role.WORK, Role.SPEECH)
        # The tasks in between are left to unwind: they write the interrupted reply's transcript.
        self._cancel_once([t for t in work if not call.is_releasing(t) and call.blame(t)])
        for activity in call.open_activities():
            activities.interrupt_speech(activity)
            activities.stop_awaiting_transcript(activity)
            waits.break_lock(activity._lock)

        def stop_unwinding() -> None:
            self._cancel_once([task for task in work if not task.done()], blame=True)
            for activity in call.activities:
                activities.end_speech(activity)

        span = self._set_deadline()
        self._later(min(span * budgets.UNWIND_SHARE, budgets.MAX_UNWIND), stop_unwinding)

    def _set_deadline(self) -> float:
        now = self._loop.time()
        allowed = max(0.0, min(self._budget.close, self._call.limit - now)) + budgets.SLACK
        self._ends_at = min(self._ends_at, now + allowed)
        span = self._ends_at - now
        self._call.deadline.set(self._ends_at - min(span * budgets.REAP_SHARE, budgets.MAX_REAP))
        return span

    def _cancel_once(self, tasks: list[Task], *, blame: bool = False) -> None:
        """A second cancellation would cut a `finally` block short, and any would a release."""
        for task in tasks:
            if task not in self._call.cancelled and not self._call.is_releasing(task):
                if blame:
                    self._call.blame(task)
                self._call.cancel(task)

    def _cut(self, task: Task) -> None:
        self._call.blame(task)
        self._call.cancel(task)

    def _later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._loop.call_later(delay, callback))

    def _report(self, *, finished: bool) -> CloseReport:
        call, now = self._call, self._loop.time()
        return CloseReport(
            reason=self._request["reason"].value,
            duration=round(self._spent + now - self._started, 3),
            forced=call.forced,
            finished=finished,
            steps=tuple(step.report(now) for step in call.ledger.steps),
        )
