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
from ..patching import Slot
from ..runtime.logs import log_own_error


class _Closes(Protocol):
    closer: Task | None


_Call = TypeVar("_Call", bound=_Closes)

CLAIM_FIELD = Slot[object]("claim").field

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
        self._claims: dict[Task, Claim[_Call]] = {}
        self._prune_at = _PRUNE_EVERY

    def adopt(
        self, task: Task, role: Role, name: str | None = None, serves: Task | None = None
    ) -> None:
        claim = self._claims[task] = Claim(self._call, role, name, serves)
        setattr(task, CLAIM_FIELD, claim)
        try:
            if role is _RELAY:  # a turn's tasks end before it, and the collector would age them
                task.add_done_callback(self.prune)
            elif len(self._claims) > self._prune_at:
                self.prune()
            if name and self._call.closer is not None:
                self.report_work()
        except Exception:
            log_own_error("adopting a task")

    def disown(self, task: Task) -> list[Task]:
        """Give up a task and those that serve it. Returns them."""
        tasks = [*(other for other in self.alive() if self._claims[other].serves is task), task]
        for each in tasks:
            if (claim := self._claims.pop(each, None)) and claim.step:
                claim.step.forget()
            setattr(each, CLAIM_FIELD, None)
        return tasks

    def prune(self, _: object = None) -> None:
        for task in [task for task in self._claims if task.done()]:
            del self._claims[task]
            setattr(task, CLAIM_FIELD, None)  # upstream keeps a reply's tasks
        self._prune_at = 2 * len(self._claims) + _PRUNE_EVERY

    def alive(self, *roles: Role) -> list[Task]:
        """Those in these roles, or in any, apart from the one that closes."""
        return [
            task
            for task, claim in self._claims.items()
            if (not roles or claim.role in roles)
            and not task.done()
            and task is not self._call.closer
        ]

    def is_releasing(self, task: Task | None, target: object = None) -> bool:
        """Whether `task` is in the middle of releasing `target`, or anything."""
        targets = [step.target for step in self._ledger.steps if step.task is task]
        return any(each is not None if target is None else each is target for each in targets)

    def report_work(self) -> None:
        """Give each tool and `on_exit` its line in the report, however it ends."""
        for task in self.alive(Role.WORK):
            if (claim := self._claims[task]).name:
                self._step_for(task, claim)

    def steps_of(self, task: Task, *, always: bool = False) -> list[Step]:
        """Its lines in the report. One that has none gets one, unless it waits for another."""
        steps = [step for step in self._ledger.running() if step.task is task]
        claim = getattr(task, CLAIM_FIELD, None)
        if claim and not steps and (always or stacks.component(stacks.of_task(task))):
            steps = [step := self._step_for(task, claim)]
            step.started = min(step.started, self._ledger.round_began)
        return steps

    def report_cut(self, task: Task, *, always: bool = False) -> list[Step]:
        """Put a task in the report as out of time."""
        steps = self.steps_of(task, always=always)
        for step in steps:
            step.note_cut()
        return steps

    def cut(self, task: Task) -> None:
        self.report_cut(task)
        self.cancel(task)

    def cancel_once(self, tasks: Iterable[Task], *, report: bool = False) -> None:
        """Not those that are releasing something, nor those that are unwinding already."""
        for task in tasks:
            if not task.done() and not self.is_releasing(task):
                if report:
                    self.report_cut(task)
                if (claim := self._claims.get(task)) and not claim.cancelled:
                    self.cancel(task)

    def cancel(self, task: Task) -> None:
        """Cancel one of the session's tasks, but not an application's task that it awaits."""
        note_cancelled([task])
        awaited = internals.awaited_by(task)
        if isinstance(awaited, asyncio.Task):
            if not self.is_releasing(task):
                if internals.interrupt(task, asyncio.CancelledError(), lambda: self.cancel(task)):
                    return
            elif not getattr(awaited, CLAIM_FIELD, None):  # the resource's own, as an MCP client is
                self.adopt(awaited, Role.BACKGROUND)
        waiting.cancel(task)

    def _step_for(self, task: Task, claim: Claim[Any]) -> Step:
        if claim.step is None:
            frames = [] if claim.name else stacks.component(stacks.of_task(task))
            name = claim.name or (frames[0].name if frames else stacks.name_of(task))
            claim.step = Step(self._ledger, name)
            claim.step.follow(task)
        return claim.step
