"""Work that the close has stopped waiting for runs on until `finish`, and is then cancelled."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from livekit.agents import llm

from ... import budgets, telemetry
from ...aio import loops, reaping, waits
from ...aio.ledger import Step
from ...budgets import TeardownBudget
from ...call.call import Call
from ...call.tasks import Task, claim_of
from . import after_close, tool_results
from .releases import leave_to_application
from .resources import set_up_since_close
from .steps import close_span, contained
from .streams import silence_streams


class LateWork:
    def __init__(self, call: Call, budget: TeardownBudget, started: float) -> None:
        self._call, self._budget = call, budget
        self._loop = asyncio.get_running_loop()
        self._finish_at = started + budget.finish
        self._changed = asyncio.Event()
        self._steps: dict[Step, None] = {}
        self._cancelled: set[Task] = set()

    def allow(self) -> None:
        """From now on the close spares what may run late."""
        self._call.tasks.spare_while(lambda: self._time_left() > 0, _is_toolset)

    def note_forced(self) -> None:
        if budgets.ends_with_drain(self._budget):
            self._finish_at = -math.inf

    def begin(self) -> None:
        """See late work through in a task of its own, if there is or may be any."""
        call = self._call
        postponed = any(step.postponed for step in call.ledger.steps)
        may_come = call.forced and not call.close_event_sent and self._time_left() > 0
        if call.late_work is None and (call.tasks.late() or postponed or may_come):
            task = asyncio.create_task(self._run(), name="livekit_hardened.late_work")
            call.begin_late_work(task, self._changed.set)
            loops.keep_running_for(task)
            after_close.keep_usable(call, task)
        for task in call.tasks.late():
            self._steps |= dict.fromkeys(call.tasks.report_running(task))

    def _time_left(self) -> float:
        call, ends = self._call, self._finish_at
        if call.work_limit < math.inf:  # keep a part of what there is for unwinding
            there_is = call.work_limit - call.work_limited_at
            ends = min(ends, call.work_limit - min(self._budget.close, there_is / 4))
        return max(0.0, ends - self._loop.time() - budgets.TIMER_ERROR)

    async def _run(self) -> None:
        await asyncio.sleep(0)  # an eager task factory runs this before begin() has finished
        call = self._call
        in_time = False
        with contained(call, "waiting for late work"):
            in_time = await self._let_work_finish()
        if call.closer is not None:  # it may leave more
            await asyncio.wait([call.closer])
            with contained(call, "waiting for late work"):
                in_time = await self._let_work_finish()
        with contained(call, "ending late work"):
            for opener in call.resources.handed_on():
                leave_to_application(call, opener)
            for task in self._remaining():  # what the late work has left behind
                call.tasks.cancel_once(task)
            await self._see_out()
        unreleased = [step for step in call.ledger.steps if step.postponed]
        for step in unreleased:
            step.resume()  # from here on a retry may take it, whatever becomes of this attempt
        with contained(call, "releasing what late work needed"):
            if in_time:  # their time must not be less for our having put them off
                self._finish_at = self._loop.time() + self._budget.finish
            of_session = call.resources.shared_by(call.session)
            for last in (False, True):  # in upstream's order
                await self._release([step for step in unreleased if (step in of_session) is last])
        with contained(call, "recording late work"):
            telemetry.record_late_work(list(self._steps), close_span.get(call))

    async def _let_work_finish(self) -> bool:
        """Returns whether it all did. What is left at `finish` is cancelled."""
        tasks, tools = self._call.tasks, tool_results.note_running_tools(self._call)
        # Upstream's close cancels these once it has nothing else to wait for.
        background = [tool.task for tool in tools if tool.cancellable and tool.in_background]

        def needed() -> list[Task]:
            helpers = [helper for task in background for helper in tasks.helpers_of(task)]
            return [task for task in tasks.late() if task not in (*background, *helpers)]

        await self._wait_while(needed)
        for task in background:
            if not task.done():
                tasks.cancel_once(task, even_if_late=True)
        await self._wait_while(tasks.late)

        overdue = tasks.late(even_if_overdue=True)
        self._call.note_awaited(_awaited_by(overdue))
        for task in overdue:
            claim = claim_of(task)
            if claim and claim.serves is None and task not in self._cancelled:
                self._cancelled.add(task)
                self._report_and_cancel(task)  # it ends its own helpers
        return not self._cancelled

    async def _release(self, steps: list[Step]) -> None:
        for step in steps:
            if set_up_since_close(self._call, step.target):
                self._call.ledger.forget(step)
            elif not step.attempts:  # else a retry has taken it
                self._steps[step] = None
                self._call.start_release(step)
        await self._wait_while(self._call.tasks.late)
        await self._see_out()

    async def _wait_while(self, running: Callable[[], list[Task]]) -> None:
        """Until `running()` is empty, as it is when the time is up."""
        while tasks := running():
            self._changed.clear()
            changed = asyncio.ensure_future(self._changed.wait())
            seconds = self._time_left() + budgets.TIMER_ERROR
            try:
                await asyncio.wait(
                    [*tasks, changed],
                    timeout=seconds if seconds < math.inf else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            finally:
                changed.cancel()

    async def _see_out(self) -> None:
        """Give the remaining tasks the `close` budget to end, and then insist."""
        if not (tasks := self._remaining()):
            return
        now = self._loop.time()
        seconds = max(0.0, min(self._budget.close, self._call.work_limit - now)) + budgets.SLACK
        patience = seconds - budgets.reaping_time(seconds)
        await asyncio.wait(tasks, timeout=patience if patience < math.inf else None)
        if self._remaining():
            silence_streams(self._call)
        await reaping.reap(self._remaining, now + seconds, self._report_and_cancel)
        for task in self._remaining():
            reaping.hold(task, self._call.tasks.report_late(task, always=True)[0].name)

    def _remaining(self) -> list[Task]:
        return [task for task in self._call.tasks.alive() if not reaping.is_held(task)]

    def _report_and_cancel(self, task: Task) -> None:
        self._steps |= dict.fromkeys(self._call.tasks.report_late(task))
        self._call.tasks.cancel(task, even_if_late=True)


def _is_toolset(target: object) -> bool:
    """Its `aclose` is the application's code, and may be saving something."""
    return isinstance(target, llm.Toolset)


def _awaited_by(late: list[Task]) -> list[Task]:
    """The application's own tasks among those that they are waiting for."""
    own = (task for task in asyncio.all_tasks() if late and claim_of(task) is None)
    return [task for task in own if waits.is_awaited(task, late.__contains__)]
