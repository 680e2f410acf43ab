"""What a close has attempted, and how each attempt ended."""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from . import stacks
from .report import Location, Outcome, StepReport


class Ledger:
    def __init__(self) -> None:
        self.round = 0
        """0 before the close, 1 during it, and one more for each retry."""
        self.round_began = 0.0
        self.steps: dict[Step, None] = {}

    def begin_round(self) -> None:
        self.round += 1
        self.round_began = asyncio.get_running_loop().time()

    def running(self) -> list[Step]:
        return [step for step in self.steps if step.task and step.running]


class Step:
    """The release of a `target`, which can be tried again, or work to wait for, which cannot."""

    def __init__(
        self, ledger: Ledger, name: str, *, target: object = None, container: bool = False
    ) -> None:
        self.name, self.target = name, target
        self.container = container
        """Only runs other steps, which explain a delay better than this one does."""
        self.attempts = self.round = 0
        self.started = self.ended = 0.0
        self.task: asyncio.Task[Any] | None = None
        self.error: BaseException | None = None
        self.location: Location | None = None
        self._ledger = ledger
        self._outcome: Outcome = "running"
        self._cut = False

    @property
    def running(self) -> bool:
        return (task := self.task) is not None and not task.done()

    @property
    def outcome(self) -> Outcome:
        # Its done callback may be a turn of the loop away. Other threads only look.
        if (task := self.task) is not None and asyncio._get_running_loop() is task.get_loop():
            self._collect(task)
        return "stuck" if self._cut and self.running else self._outcome

    @property
    def pending(self) -> bool:
        return self.running if self.target is None else self.outcome != "ok"

    def __enter__(self) -> None:
        """Record the block, which runs in the current task, as one attempt."""
        self._begin(asyncio.current_task())

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._end(error)
        if isinstance(error, asyncio.CancelledError):
            self.round = 0  # the task was cancelled, not the release: it deserves its own try

    def follow(self, task: asyncio.Task[Any]) -> None:
        """Record the rest of `task` as one attempt."""
        self._begin(task)
        task.add_done_callback(self._collect)

    def fail(self) -> None:
        """For an `except` block, in a task or a callback: record its error as one attempt."""
        self.attempts, self.error, self._outcome = 1, sys.exc_info()[1], "failed"
        self.started = self.ended = asyncio.get_running_loop().time()
        self._ledger.steps[self] = None

    def forget(self) -> None:
        self._ledger.steps.pop(self, None)

    def note_wait(self) -> None:
        if self.task is not None:
            self.location = stacks.waiting_at(self.task) or self.location

    def note_cut(self) -> None:
        """Time has run out for this attempt, and its task is about to be cancelled."""
        self.note_wait()
        self._cut = True

    def report(self, now: float) -> StepReport:
        outcome = self.outcome
        duration = round((now if self.task else self.ended) - self.started, 3)
        error = type(self.error).__name__ if self.error else None
        return StepReport(
            self.name, outcome, duration, self.attempts, self.pending, self.location, error
        )

    def _begin(self, task: Any) -> None:
        self.task, self.started = task, task.get_loop().time()
        self.attempts += 1
        self.round = self._ledger.round
        self._outcome, self._cut, self.error, self.location = "running", False, None, None
        self._ledger.steps[self] = None

    def _collect(self, task: asyncio.Task[Any]) -> None:
        if task is self.task and task.done():
            self._end(asyncio.CancelledError() if task.cancelled() else task.exception())

    def _end(self, error: BaseException | None) -> None:
        if self.task is None:
            return
        self.ended, self.task = self.task.get_loop().time(), None
        if error is not None and not isinstance(error, asyncio.CancelledError):
            self._outcome, self.error = "failed", error
            self.location = stacks.locate(stacks.of_error(error))
        elif self.target is None:
            self._outcome = "cancelled" if self._cut else "ok"
        elif error is None:
            self._outcome = "ok"
        else:
            self._outcome = "timed_out" if self._cut else "cancelled"
        if not self._ledger.round:
            self.forget()  # ended in mid-call: no part of the close
