"""One close of a session, and its retries."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from livekit.agents import CloseEvent, CloseReason
from opentelemetry import trace

from ...aio import internals, waiting
from ...aio.report import CloseReport
from ...aio.waiting import Task, stop, wait_until
from ...runtime import budgets, telemetry
from ...session.call import Call
from ...session.tasks import Role
from . import activities, resources, tool_results, work
from .releases import leave_to_application, release_if_due, releasing, watch_owned
from .steps import Tracing, upstream_step
from .streams import silence_streams
from .timing import Actions, Timing


class Request(NamedTuple):
    reason: CloseReason
    drain: bool
    error: Any


class Close:
    """Runs in a task of its own, so that it outlives a caller that is cancelled."""

    def __init__(
        self, call: Call, upstream: Callable[[], Awaitable[None]], request: Request
    ) -> None:
        self._call, self._upstream, self._request = call, upstream, request
        self._loop = asyncio.get_running_loop()
        self._spent = 0.0
        self._first: Timing | None = None
        self._replies: list[Task] = []

    def begin(self) -> None:
        """Start the close, or a retry of what it left."""
        call = self._call
        timing = self._timing = Timing(call)
        is_retry = call.ledger.close_has_begun
        if not is_retry:
            self._first = timing
            actions = Actions(self._force, self._cancel_work, self._end_replies)
            timing.start_drain(actions, drains=self._request.drain)
        recorded = asyncio.Event()
        closer = asyncio.create_task(self._main(recorded, is_retry), name="livekit_hardened.close")
        closer.add_done_callback(lambda _: timing.stop())
        recorded.set()
        call.begin_close(closer, self._report)

    def needs_retry(self) -> bool:
        return any(step.pending for step in self._call.ledger.steps)

    async def _main(self, recorded: asyncio.Event, is_retry: bool) -> None:
        await recorded.wait()  # waits only under an eager task factory
        call = self._call
        if call.closer is not asyncio.current_task():  # begin() failed
            return
        call.deadline.leave_enclosing()  # the caller may be inside start()
        before = {step: step.attempts for step in call.ledger.steps if is_retry}
        try:
            await self._run(is_retry)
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
            if not self.needs_retry():
                call.resources.forget_holders()
            steps = [step for step in call.ledger.steps if step.attempts != before.get(step)]
            span = call.part(Tracing).span or trace.get_current_span()
            healthy = not call.forced and all(step.outcome == "ok" for step in call.ledger.steps)
            report = self._report(with_steps=not healthy)  # they take time, and nothing reads them
            telemetry.record_close(report, steps, self._timing.started, span, retry=is_retry)

    async def _run(self, is_retry: bool) -> None:
        if is_retry:
            self._cancel_again()
        else:
            await self._close()
        await self._release_the_rest()

    async def _close(self) -> None:
        call, session = self._call, self._call.session
        call.note_if_started()
        for task in call.tasks.alive(Role.WORK):
            call.tasks.report_if_named(task)
        tool_results.note_close_begins(call)

        upstream_finished = await self._run_upstream()
        if not call.close_event_sent:
            # Upstream gave up half-way, or did nothing since start() never finished.
            call.note_if_started()
            session._closing = True
            await self._finish_activities(interrupt=not (self._request.drain and call.started))
            await activities.await_realtime_closes(call)
            session._started, session._activity, session._next_activity = False, None, None
            resources.watch_session(call)
            with releasing(call, session), upstream_step(call, "detach"):
                resources.detach_io(call)
            session._started = True
            upstream_finished = await self._run_upstream()
        elif not call.forced:
            self._leave_lost_work()
        await self._send_close_event()
        for step in () if upstream_finished else resources.watch_session(call):
            release_if_due(call, step)

        await self._wait_for(call.tasks.alive(Role.WORK, Role.TOOLSET, Role.RELAY), 0.25)
        await self._finish_activities(interrupt=True)

    def _leave_lost_work(self) -> None:
        """What upstream's close has not waited for is neither waited for nor woken.

        Such is a tool in a toolset that stays open, or one whose `AgentTask` a handoff replaced.
        """
        call = self._call
        for node in call.tasks.alive(Role.NODE):  # cancelled, and its model may be rolling back
            if any(work.may_have_effects(s.target) for s in call.resources.opened_by(node)):
                leave_to_application(call, node)
        if not (lost := call.tasks.alive(Role.WORK)):
            return
        agents = [activities.agent_of(task) for task in lost]
        for activity in call.open_activities():
            if any(agent is activity.agent for agent in agents):  # it may yet need its toolsets
                call.forget_activity(activity)
        for task in call.tasks.alive(Role.WORK, Role.RELAY, Role.SPEECH):  # and their replies
            leave_to_application(call, task)

    async def _run_upstream(self) -> bool:
        """Returns whether it ran to its end."""
        call = self._call
        resources.watch_session(call)
        with (
            releasing(call, call.session),
            upstream_step(call, "close session", budgets.UPSTREAM_SHARE),
        ):
            await self._upstream()
            return True
        return False

    async def _send_close_event(self) -> None:
        session, request = self._call.session, self._request
        session._started = False
        if not self._call.close_event_sent:
            session.emit("close", CloseEvent(reason=request.reason, error=request.error))

    async def _finish_activities(self, *, interrupt: bool) -> None:
        for activity in self._call.open_activities():
            if interrupt:
                activities.interrupt_speech(activity)
            await activities.finish(self._call, activity)

    def _cancel_again(self) -> None:
        for step in self._call.ledger.running():
            if step.task is not None:
                step.note_retry()
                self._call.tasks.cancel(step.task)

    async def _release_the_rest(self) -> None:
        call = self._call
        self._timing.start_close()  # the work is over, so `drain` has no further say
        for opener in call.resources.handed_on():
            leave_to_application(call, opener)
        for task in call.tasks.alive(Role.WORK):
            if call.resources.opened_by(task):  # it would take its stream's end for an answer
                self._report_and_cancel(task)
        # Nothing reads from these any more. In a healthy close there are none, as a rule.
        unwinding = call.tasks.alive()
        self._cancel_once(unwinding, report=call.forced)
        await self._wait_for(unwinding, 0.25)

        for old in call.resources.take_left_over():
            watch_owned(call, old.target, old.name, inline=True)
        for step in [*call.ledger.steps, *call.resources.owned()]:
            if step.due:
                release_if_due(call, step)
        with call.deadline.share(1.0):
            while tasks := call.tasks.alive():
                await wait_until(tasks, first=True)

        for step in resources.parts_not_reached(call):
            release_if_due(call, step)
        if call.tasks.alive():
            silence_streams(call)
            await stop(
                call.tasks.alive,
                self._timing.ends_at,
                unwind_until=self._loop.time() + budgets.LAST_CHANCE,
                cancel=self._report_and_cancel,
            )
        if call.session._activity_lock.locked():  # by a task that will not die
            call.session._activity_lock = asyncio.Lock()

    async def _wait_for(self, tasks: list[Task], fraction: float) -> None:
        if tasks:
            with self._call.deadline.share(fraction):
                await wait_until(tasks)

    def _force(self) -> None:
        """Stop waiting for providers and devices, and interrupt the speech."""
        call = self._call
        call.session._closing = True
        for step in call.ledger.running():
            step.note_wait()
        self._note_replies()
        for activity in call.open_activities():
            activities.interrupt_speech(activity)
            activities.stop_awaiting_transcript(activity)
            internals.break_lock(activity._lock)

    def _cancel_work(self) -> None:
        call = self._call
        for step in call.ledger.running():
            step.note_wait()
        self._note_replies()
        for tool in tool_results.note_running_tools(call):
            tool.give_up()
        self._cancel_once(call.tasks.alive(Role.WORK), report=True)
        if not budgets.ends_with_drain(self._timing.budget):  # else they may have only just begun
            for task in resources.toolsets_closing(call):
                self._report_and_cancel(task)

    def _note_replies(self) -> None:
        """They get a moment to unwind by themselves, and to write the interrupted transcript."""
        tasks = self._call.tasks
        self._replies = tasks.alive(Role.RELAY, Role.TOOLSET, Role.NODE, Role.SPEECH)
        for task in self._replies:
            if not tasks.is_releasing(task):
                tasks.report_cut(task)

    def _end_replies(self) -> None:
        replies, self._replies = self._replies, []
        self._cancel_once([task for task in replies if not task.done()], report=True)
        for activity in self._call.activities:
            activities.end_speech(activity)

    def _cancel_once(self, tasks: list[Task], *, report: bool) -> None:
        for task in tasks:
            if report and not self._call.tasks.is_releasing(task):
                self._call.tasks.report_cut(task)
            self._call.tasks.cancel_once(task)

    def _report_and_cancel(self, task: Task) -> None:
        self._call.tasks.report_cut(task)
        self._call.tasks.cancel(task)

    def _report(self, *, with_steps: bool = True) -> CloseReport:
        call, now = self._call, self._loop.time()
        under_way = call.closer is not None
        return CloseReport(
            reason=self._request.reason.value,
            duration=round(self._spent + under_way * (now - self._timing.started), 3),
            forced=call.forced,
            finished=not under_way,
            steps=call.ledger.reports(now) if with_steps else (),
            slow=self._first is not None and self._first.slow,
        )
