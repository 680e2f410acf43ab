"""The tasks that a session owns, and what its close has done to each."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ..aio import internals, stacks, waiting
from ..aio.ledger import Ledger, Step
from ..aio.waiting import Task


class _Closes(Protocol):
    closer: Task | None


_Call = TypeVar("_Call", bound=_Closes)

CLAIM_FIELD = "_hardened_claim"

_PRUNE_EVERY = 16  # ended tasks are dropped in batches: a done callback on each costs more


class Role(enum.IntEnum):
    WORK = enum.auto()
    """Runs a tool or hook of the application's."""
    TOOLSET = enum.auto()
    """Sets a toolset up, or closes it."""
    RELAY = enum.auto()
    """Runs a reply, a handoff or a start, by waiting for other tasks. It writes the history."""
    NODE = enum.auto()
    """Runs a node or a `say()` generator, which may do more than speak."""
    SPEECH = enum.auto()
    """Produces or plays a reply, so it can hold the close up."""
    BACKGROUND = enum.auto()
    """Idle in a healthy call. Upstream's close ends it in its turn."""
    PROBE = enum.auto()
    """Finds out whether a provider has recovered. Upstream's close does not know of it."""


_RELAY = Role.RELAY  # an enum is slow to read


@dataclass(slots=True)
class Claim(Generic[_Call]):
    """Marks a task as a session's."""

    call: _Call
    role: Role
    name: str | None
    serves: Task | None
    """The tool, hook or node whose stream or helper this is."""
    cancelled: bool = False
    """It is unwinding, and a second cancellation would cut its `finally` blocks short."""
    step: Step | None = None
    """Its line in the close report."""


def _claim(task: Task) -> Claim[Any] | None:
    return getattr(task, CLAIM_FIELD, None)


def served_task() -> Task | None:
    """The running task, or the one that it serves in turn."""
    claim = getattr(task := asyncio.current_task(), CLAIM_FIELD, None)
    return claim.serves if claim and claim.serves else task


def note_cancelled(futures: Iterable[object]) -> None:
    """Upstream is about to cancel these."""
    for future in futures:
        if claim := getattr(future, CLAIM_FIELD, None):
            claim.cancelled = True


class Tasks(Generic[_Call]):
    def __init__(self, call: _Call, ledger: Ledger) -> None:
        self._call, self._ledger = call, ledger
        self._tasks: list[Task] = []
        self._waits: list[Task] = []
        self._prune_at = _PRUNE_EVERY

    def adopt(
        self, task: Task, role: Role, name: str | None = None, serves: Task | None = None
    ) -> None:
        setattr(task, CLAIM_FIELD, Claim(self._call, role, name, serves))
        self._tasks.append(task)
        if role is _RELAY:  # a turn's tasks end before it, and the collector would age them
            task.add_done_callback(self._prune)
        elif len(self._tasks) > self._prune_at:
            self._prune()
        if name and self._call.closer is not None:
            self.report_if_named(task)

    def adopt_later(self, task: Task) -> None:
        """For a task that only waits, which as a rule has ended before a close looks for it."""
        self._waits.append(task)
        if len(self._waits) > self._prune_at:
            self._prune()

    def disown(self, task: Task) -> None:
        if (claim := _claim(task)) and claim.step:
            self._ledger.forget(claim.step)
        setattr(task, CLAIM_FIELD, None)
        self._tasks = [other for other in self._tasks if other is not task]

    def alive(self, *roles: Role) -> list[Task]:
        """Those in these roles, or in any, apart from the one that closes."""
        plain_waits, self._waits = self._waits, []
        for task in plain_waits:
            if not task.done() and _claim(task) is None:
                self.adopt(task, Role.SPEECH)
        self._tasks = [task for task in self._tasks if not task.done()]
        alive = [task for task in self._tasks if task is not self._call.closer]
        return [t for t in alive if (c := _claim(t)) and c.role in roles] if roles else alive

    def helpers_of(self, task: Task) -> list[Task]:
        return [other for other in self.alive() if (c := _claim(other)) and c.serves is task]

    def report_running(self, task: Task) -> list[Step]:
        """Put slow work in the report, with the place where it is now."""
        steps = self._steps_of(task)
        for step in steps:
            step.note_wait()
        return steps

    def report_if_named(self, task: Task) -> None:
        """Give a tool or `on_exit` its line in the report, however it ends."""
        if (claim := _claim(task)) and claim.name and claim.role is Role.WORK:
            self._step_for(task, claim)

    def report_cut(self, task: Task, *, always: bool = False) -> list[Step]:
        """Put a task in the report as out of time, unless it merely waits for another."""
        steps = self._steps_of(task, always=always)
        for step in steps:
            step.note_cut()
        return steps

    def is_releasing(self, task: Task | None, target: object = None) -> bool:
        """Whether `task` is in the middle of releasing `target`, or anything."""
        steps = (step for step in self._ledger.steps if step.task is task and step.release)
        return any(target is None or step.target is target for step in steps)

    def cancel_once(self, task: Task) -> None:
        """Not if it is unwinding already, nor if it is releasing something."""
        if (claim := _claim(task)) and not claim.cancelled and not self.is_releasing(task):
            self.cancel(task)

    def cancel(self, task: Task) -> None:
        """Cancel one of the session's tasks, but not an application's task that it awaits."""
        if claim := _claim(task):
            claim.cancelled = True
        awaited = internals.awaited_by(task)
        if isinstance(awaited, asyncio.Task):
            if not self.is_releasing(task):
                if internals.interrupt(task, asyncio.CancelledError(), lambda: self.cancel(task)):
                    return
            elif _claim(awaited) is None:  # the resource's own, such as an MCP client
                self.adopt(awaited, Role.BACKGROUND)
        waiting.cancel(task)

    def _steps_of(self, task: Task, *, always: bool = False) -> list[Step]:
        claim = _claim(task)
        steps = [step for step in self._ledger.running() if step.task is task]
        if claim and not steps and (always or stacks.component(stacks.of_task(task))):
            steps = [self._step_for(task, claim)]
            steps[0].backdate(self._ledger.round_began)
        return steps

    def _prune(self, _: object = None) -> None:
        alive = []
        for task in self._tasks:
            if task.done():
                setattr(task, CLAIM_FIELD, None)  # upstream keeps a reply's tasks
            else:
                alive.append(task)
        self._tasks, self._waits = alive, [task for task in self._waits if not task.done()]
        self._prune_at = 2 * (len(alive) + len(self._waits)) + _PRUNE_EVERY

    def _step_for(self, task: Task, claim: Claim[Any]) -> Step:
        if claim.step is None:
            frames = [] if claim.name else stacks.component(stacks.of_task(task))
            name = claim.name or (frames[0].name if frames else stacks.name_of(task))
            claim.step = Step(self._ledger, name)
            claim.step.follow(task)
        return claim.step
