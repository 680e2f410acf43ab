"""One close of a session, and its retries."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from livekit.agents import CloseEvent, CloseReason
from opentelemetry import trace

from ...aio import waiting
from ...aio.deadline import Share, leave_enclosing
from ...aio.report import CloseReport
from ...aio.waiting import Task, stop, wait_until
from ...runtime import budgets, telemetry
from ...session.call import Call
from ...session.tasks import Role
from . import activities, resources, tool_results, work
from .releases import Resource, Watched, leave_to_application, watch_owned
from .steps import Tracing, upstream_step
from .streams import silence_streams
from .timing import Timing


class Close:
    """Runs in a task of its own, so that it outlives a caller that is cancelled."""

    def __init__(
        self,
        call: Call,
        upstream: Callable[[], Awaitable[None]],
        reason: CloseReason,
        drain: bool,
        error: Any,
    ) -> None:
        self.call, self._upstream, self._watched = call, upstream, call.part(Watched)
        self._reason, self._drain, self._error = reason, drain, error
        self._loop = asyncio.get_running_loop()
        self._first = self._timing = Timing(call)
        self._spent = 0.0

    def begin(self) -> None:
        self._start(is_retry=False)
        self._timing.start_drain(drains=self._drain)

    def retry(self) -> None:
        """What the close has left, if anything."""
        if self._has_work_left():
            self._timing = Timing(self.call)
            self._start(is_retry=True)

    def _has_work_left(self) -> bool:
        return any(step.pending for step in self.call.ledger.steps)

    def _start(self, *, is_retry: bool) -> None:
        closer = waiting.start(self._main(is_retry), "livekit_hardened.close")
        closer.add_done_callback(self._timing.stop)
        self.call.begin_close(closer, self._report)

    async def _main(self, is_retry: bool) -> None:
        call = self.call
        leave_enclosing()  # the caller may be inside start()
        before = {step: step.attempts for step in call.ledger.steps if is_retry}
        try:
            await (self._cancel_again() if is_retry else self._close())
            await self._release_the_rest()
        except Exception:  # a bug of ours. Each stage skips what is done, so go through again.
            call.note_own_error("the close")
            for stage in (self._close, self._send_close_event, self._release_the_rest):
                with call.guard("the close"):
                    await stage()
        with call.guard("listing what is left"):
            self._timing.stop()
            for task in call.tasks.alive():
                waiting.hold(task, call.tasks.report_cut(task, always=True)[0].name)
        tool_results.record_tools(call)
        self._spent += self._loop.time() - self._timing.started
        call.end_close()
        with call.guard("recording the close"):
            healthy = not call.forced and all(step.outcome == "ok" for step in call.ledger.steps)
            if healthy or not self._has_work_left():
                self._watched.forget_shared()
            steps = [] if healthy else [s for s in call.ledger.steps if s.attempts != before.get(s)]
            span = call.part(Tracing).span or trace.get_current_span()
            report = self._report(with_steps=not healthy)  # they take time, and nothing reads them
            telemetry.record_close(report, steps, self._timing.started, span, retry=is_retry)

    async def _close(self) -> None:
        call, session = self.call, self.call.session
        call.note_if_started()
        call.tasks.report_work()
        tool_results.note_close_begins(call)

        upstream_finished = await self._run_upstream()
        if not call.close_event_sent:
            # Upstream gave up half-way, or did nothing since start() never finished.
            call.note_if_started()
            session._closing = True
            await self._finish_activities(interrupt=not (self._drain and call.started))
            await activities.await_realtime_closes(call)
            session._started, session._activity, session._next_activity = False, None, None
            resources.watch_session(call)
            with upstream_step(call, "detach", session):
                resources.detach_io(call)
            session._started = True
            upstream_finished = await self._run_upstream()
        elif not call.forced:
            self._leave_lost_work()
        await self._send_close_event()
        for resource in () if upstream_finished else resources.watch_session(call):
            resource.release_if_due()

        await self._wait_for(call.tasks.alive(Role.WORK, Role.TOOLSET, Role.RELAY))
        await self._finish_activities(interrupt=True)

    def _leave_lost_work(self) -> None:
        """What upstream's close has not waited for is neither waited for nor woken.

        Such is a tool in a toolset that stays open, or one whose `AgentTask` a handoff replaced.
        """
        call = self.call
        for node in call.tasks.alive(Role.NODE):  # cancelled, and its model may be rolling back
            if any(work.may_have_effects(s.target) for s in self._watched.opened_by(node)):
                leave_to_application(call, node)
        if not (lost := call.tasks.alive(Role.WORK)):
            return
        agents = [activities.agent_of(task) for task in lost]
        for activity in call.open_activities():
            if any(agent is activity.agent for agent in agents):  # it may yet need its toolsets
                call.activities.remove(activity)
        for task in call.tasks.alive(Role.WORK, Role.RELAY, Role.SPEECH):  # and their replies
            leave_to_application(call, task)

    async def _run_upstream(self) -> bool:
        """Returns whether it ran to its end."""
        call, finished = self.call, False
        resources.watch_session(call)
        with upstream_step(call, "close session", call.session, budgets.UPSTREAM_SHARE):
            await self._upstream()
            finished = True
        call.tasks.cancel_once(call.tasks.alive(Role.PROBE))
        return finished

    async def _send_close_event(self) -> None:
        self.call.session._started = False
        if not self.call.close_event_sent:
            self.call.session.emit("close", CloseEvent(reason=self._reason, error=self._error))

    async def _finish_activities(self, *, interrupt: bool) -> None:
        for activity in self.call.open_activities():
            if interrupt:
                activities.interrupt_speech(activity)
            await activities.finish(self.call, activity)

    async def _cancel_again(self) -> None:
        for step in self.call.ledger.running():
            if step.task is not None:
                step.attempts += 1
                self.call.tasks.cancel(step.task)

    async def _release_the_rest(self) -> None:
        call, tasks, watched = self.call, self.call.tasks, self._watched
        self._timing.start_close()  # the work is over, so `drain` has no further say
        for stream in watched.owned():
            if stream.opener and stream.is_handed_on:
                leave_to_application(call, stream.opener)
        for task in tasks.alive(Role.WORK):
            if watched.opened_by(task):  # it would take its stream's end for an answer
                tasks.cut(task)
        # Nothing reads from these any more. In a healthy close there are none, as a rule.
        tasks.cancel_once(unwinding := tasks.alive(), report=call.forced)
        await self._wait_for(unwinding)

        while watched.left_over:
            (old := watched.left_over.popleft()).stop_watching()
            watch_owned(call, old.target, old.name, inline=True)
        for step in [*call.ledger.steps, *watched.owned()]:
            if isinstance(step, Resource):
                step.release_if_due()
        with Share(call.deadline, 1.0):
            while alive := tasks.alive():
                await wait_until(alive, first=True)

        for part in resources.parts_not_reached(call):
            part.release_if_due()
        if tasks.alive():
            silence_streams(call)
            last_chance, ends_at = self._loop.time() + budgets.LAST_CHANCE, self._timing.ends_at
            await stop(tasks.alive, ends_at, unwind_until=last_chance, cancel=tasks.cut)
        if call.session._activity_lock.locked():  # by a task that will not die
            call.session._activity_lock = asyncio.Lock()

    async def _wait_for(self, tasks: list[Task]) -> None:
        if tasks:
            with Share(self.call.deadline, 0.25):
                await wait_until(tasks)

    def _report(self, *, with_steps: bool = True) -> CloseReport:
        """Safe from any thread: copying the steps is atomic, and a report changes nothing."""
        call, now = self.call, self._loop.time()
        under_way = call.closer is not None
        return CloseReport(
            reason=self._reason.value,
            duration=round(self._spent + under_way * (now - self._timing.started), 3),
            forced=call.forced,
            finished=not under_way,
            steps=tuple(step.report(now) for step in list(call.ledger.steps)) if with_steps else (),
            slow=self._first.slow,
        )
