"""One close of a session, and its retries."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from livekit.agents import CloseEvent
from opentelemetry import trace

from ... import telemetry
from ...cleanup import budgets, reaping, waits
from ...cleanup.report import CloseReport
from . import activities, resources
from .call import Call, Role, Task
from .releases import own, releasing
from .streams import silence_streams
from .timing import Timing


class Close:
    """Runs in a task of its own, so that it outlives a caller that is cancelled."""

    def __init__(
        self, call: Call, upstream: Callable[[], Awaitable[None]], request: dict[str, Any]
    ) -> None:
        self._call, self._upstream, self._request = call, upstream, request
        self._spent = 0.0

    def begin(self) -> None:
        """Start the close, or a retry of what it left."""
        call = self._call
        self._timing = Timing(call)
        call.closing_since = self._timing.started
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
            self._timing.stop()
            for task in call.tasks():
                reaping.hold(task, call.blame(task, always=True)[0].name)
            call.closer = None
            call.cancelled.clear()
            report = self._report(finished=True)
            self._spent = report.duration
            call.report = lambda: report
        steps = [step for step in call.ledger.steps if step.attempts != before.get(step)]
        span = call.span or trace.get_current_span()
        telemetry.record_close(report, steps, self._timing.started, span, retry=retry)

    async def _close(self) -> None:
        call, session = self._call, self._call.session
        for task in call.tasks(Role.WORK):
            call.follow_if_named(task)
        self._timing.start_drain(self._force, credit_playout=self._request.get("drain", False))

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
        self._timing.start_close()  # the work is over, so `drain` has no further say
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
            await reaping.reap(call.tasks, self._timing.ends_at, self._cut)
        if call.session._activity_lock.locked():  # by a task that will not die
            call.session._activity_lock = asyncio.Lock()

    async def _wait_for(self, tasks: list[Task], fraction: float) -> None:
        if tasks:
            with self._call.deadline.share(fraction):
                await asyncio.wait(tasks)

    def _force(self) -> None:
        """The drain budget has run out: cancel the work, and stop waiting without limit."""
        call = self._call
        call.forced = call.session._closing = True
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

        left = self._timing.start_close()
        self._timing.later(min(left * budgets.UNWIND_SHARE, budgets.MAX_UNWIND), stop_unwinding)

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

    def _report(self, *, finished: bool) -> CloseReport:
        call, now = self._call, asyncio.get_running_loop().time()
        return CloseReport(
            reason=self._request["reason"].value,
            duration=round(self._spent + now - self._timing.started, 3),
            forced=call.forced,
            finished=finished,
            steps=tuple(step.report(now) for step in call.ledger.steps),
        )
