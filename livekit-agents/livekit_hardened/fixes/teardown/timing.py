"""The clocks of one close, or of one retry, and what happens when they run out.

`finish` runs from the start. `drain` and `close` stand still while the application's work runs,
so until `finish` nothing is given up on, cancelled or released under that work.
"""

from __future__ import annotations

import asyncio
import math

from ...aio.waiting import Task
from ...runtime import budgets, telemetry
from ...session.api import teardown_budget
from ...session.call import Call
from ...session.tasks import Role
from . import activities, resources, tool_results
from .work import Work


class Timing:
    def __init__(self, call: Call) -> None:
        self._call, self._loop = call, asyncio.get_running_loop()
        self.budget = teardown_budget(call.session)
        self._timer: asyncio.TimerHandle | None = None
        self._drain_left, self._unwinding_left = self.budget.drain, math.inf
        self._is_draining = True
        self._work: Work | None = None
        """Until `finish` has run out. A retry has none."""
        self._warned: set[Task] = set()
        self._replies: list[Task] = []
        self.started = self._looked_at = self._loop.time()
        self.ends_at = math.inf
        self.slow = False

    def start_drain(self, *, drains: bool) -> None:
        self._drains = drains
        first = min(budgets.LOOK_EVERY, self.budget.drain)
        self._timer = self._loop.call_later(first, self._look)
        self._work = Work(self._call, drains=drains)
        self._call.deadline.hold_while(self._is_at_work)

    def start_close(self) -> None:
        """Put every wait on the `close` budget, if it is not yet."""
        now, self._is_draining, self._drain_left = self._loop.time(), False, math.inf
        self.ends_at = min(self.ends_at, self._end_of_close(now))
        self._call.deadline.set(self.ends_at - budgets.reaping_time(self.ends_at - now))

    def stop(self, _: object = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._work, self._warned, self._replies = None, set(), []

    def _end_of_close(self, begins: float) -> float:
        return max(begins, min(begins + self.budget.close, self._call.limit)) + budgets.SLACK

    def _is_at_work(self) -> bool:
        with self._call.guard("looking for work"):
            return self._work is not None and bool(self._work.running())
        return False

    def _look(self) -> None:
        pause = budgets.LOOK_EVERY
        with self._call.guard("timing the close"):
            pause = self._keep_time()
        self._timer = self._loop.call_later(pause, self._look)

    def _keep_time(self) -> float:
        """Does what is due, and returns the seconds until it should be asked again."""
        call, now = self._call, self._loop.time()
        spent, self._looked_at = now - self._looked_at, now
        is_working = False
        with call.guard("looking for work"):
            is_working = self._note_work()
        if is_working or (self._work and spent > budgets.BLOCKED_LOOP):
            self._postpone(spent)
        else:
            self._drain_left -= spent
            self._unwinding_left -= spent

        finish_left = self._finish_at() - now if self._work else math.inf
        if finish_left < budgets.TIMER_ERROR and (is_working or self._is_draining):
            self._force(cancel_work=True)
        elif self._drain_left < budgets.TIMER_ERROR and not is_working:
            self._force(cancel_work=False)
        elif self._unwinding_left < budgets.TIMER_ERROR and not is_working:
            self._unwinding_left = budgets.UNWIND_AGAIN
            self._end_replies()
        if not self._is_draining and call.limit + budgets.SLACK < self.ends_at:
            self.start_close()

        is_idle = not is_working and not (self._work and self._work.speaking())
        pause = budgets.IDLE_LOOK_EVERY if is_idle else budgets.LOOK_EVERY
        pause = pause if self._is_draining else budgets.REPEAT
        due = (self._drain_left, finish_left, self._unwinding_left)
        return min([pause, *(left for left in due if left >= budgets.TIMER_ERROR)])

    def _note_work(self) -> bool:
        """Returns whether the time since the last look went to work."""
        if (work := self._work) is None:
            return False
        running, moved = work.running(), work.speech_has_moved()
        if moved and self._is_draining:  # so the silence before it was no fault
            self._drain_left = self.budget.drain
        held_for = self._looked_at - self.started - work.played + budgets.TIMER_ERROR
        if running and self._looked_at + budgets.TIMER_ERROR < self._finish_at():
            self.slow |= held_for >= self.budget.drain
            if held_for >= min(self.budget.drain, budgets.SLOW_WORK):
                self._warn(running)
        return bool(running) or moved or work.speech_is_due()

    def _warn(self, running: list[Task]) -> None:
        for task in running:
            if task not in self._warned and (steps := self._call.tasks.steps_of(task)):
                self._warned.add(task)
                for step in steps:
                    step.note_wait()
                telemetry.warn_of_slow_work(steps[-1], self._looked_at - self.started)

    def _finish_at(self) -> float:
        budget, credit = self.budget, 0.0
        if self._work and self._drains and budgets.ends_with_drain(budget):
            credit = min(self._work.played, budgets.MAX_PLAYOUT_CREDIT)
        return min(self.started + max(budget.finish, budget.drain) + credit, self._call.work_limit)

    def _postpone(self, seconds: float) -> None:
        self.ends_at += seconds
        self._call.deadline.postpone(seconds)

    def _force(self, *, cancel_work: bool) -> None:
        """Stop waiting for providers and devices. When `finish` has run out, for work too."""
        call, now, is_first = self._call, self._loop.time(), not self._call.forced
        self.start_close()  # first of all, so that the waits are bounded even if the rest raises
        call.note_forced()
        if cancel_work:
            # What it cancels gets all of `close`, however much of that was used before.
            if (ends_at := self._end_of_close(min(now, self._finish_at()))) > self.ends_at:
                self._postpone(ends_at - self.ends_at)
            self._work = None
        self._unwinding_left = min((self.ends_at - now) * budgets.UNWIND_SHARE, budgets.MAX_UNWIND)

        for step in call.ledger.running():
            step.note_wait()
        # These get a moment to unwind by themselves, and to write the interrupted transcript.
        self._replies = call.tasks.alive(Role.RELAY, Role.TOOLSET, Role.NODE, Role.SPEECH)
        for task in self._replies:
            if not call.tasks.is_releasing(task):
                call.tasks.report_cut(task)
        if cancel_work:
            self._cancel_work()
        if is_first:
            call.session._closing = True
            for activity in call.open_activities():
                activities.stop_waiting(activity)

    def _cancel_work(self) -> None:
        call = self._call
        for tool in tool_results.note_running_tools(call):
            tool.give_up()
        call.tasks.cancel_once(call.tasks.alive(Role.WORK), report=True)
        if not budgets.ends_with_drain(self.budget):  # else they may have only just begun
            for task in resources.toolsets_closing(call):
                call.tasks.cut(task)

    def _end_replies(self) -> None:
        """Again and again, each time that there has been a moment to unwind."""
        replies, self._replies = self._replies, []
        self._call.tasks.cancel_once(replies, report=True)
        for activity in self._call.activities:
            activities.end_speech(activity)
