"""What a session owns from one `start()` to its close: tasks, activities and resources."""

from __future__ import annotations

import asyncio
import contextlib
import enum
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opentelemetry import trace

from ...cleanup import stacks, waits
from ...cleanup.deadline import Deadline
from ...cleanup.ledger import Ledger, Release, Step
from ...cleanup.report import CloseReport

Task = asyncio.Task[Any]
Holdings = dict[tuple[int, str], Step]
"""The resources of a session or an activity, by object and name of the releasing method."""

_PRUNE_EVERY = 16  # ended tasks are dropped in batches: a done callback on each costs more
MAX_LEFT_OVER = 32  # a provider whose every close fails must not make a long call grow


class Role(enum.IntEnum):
    WORK = enum.auto()
    """A tool, hook, reply or handoff. The close waits for it until the drain budget ends."""
    SPEECH = enum.auto()
    """Produces or plays a reply, so it can hold the close up."""
    BACKGROUND = enum.auto()
    """Idle in a healthy call. Upstream's close ends it in its turn."""


class Claim(NamedTuple):
    """Marks a task as a session's. Tasks with the same role and name share one."""

    call: Call
    role: Role
    name: str | None = None


class Call:
    def __init__(self, session: Any, previous: Call | None) -> None:
        self.session = session
        self.ledger = Ledger()
        self.deadline = Deadline()
        self.activities: list[Any] = []
        self.holdings: dict[object, Holdings] = {}
        self.owned: dict[Step, Task | None] = {}
        """The open streams and connections that only this call uses, and who opened each."""
        self.left_over = deque(previous.unreleased() if previous else (), maxlen=MAX_LEFT_OVER)
        """Those that failed to close in mid-call, or before a restart. The close tries again."""

        self.closer: Task | None = None
        """The task that runs the close or a retry, while one is under way."""
        self.closing_since = 0.0
        self.forced = False
        self.announced = False
        self.span: trace.Span | None = None
        self.limit = float("inf")
        """The loop time by which closing must end, whatever the budgets."""
        self.limited_at = 0.0
        self.on_limit: Callable[[], object] | None = None
        self._claims: dict[tuple[Role, str | None], Claim] = {}
        self.cancelled: set[Task] = set()
        self._tasks: list[Task] = []
        self._prune_at = _PRUNE_EVERY
        self._steps: dict[Task, Step] = {}
        earlier = previous.report() if previous else None
        self.report: Callable[[], CloseReport | None] = lambda: earlier

    def finish_by(self, limit: float) -> None:
        """Shorten the close, whether under way or still to come, and any retries."""
        if limit < self.limit:
            self.limit, self.limited_at = limit, asyncio.get_running_loop().time()
            if self.on_limit is not None:
                self.on_limit()

    def adopt(self, task: Task, role: Role, name: str | None = None) -> None:
        claim = self._claims.get((role, name))
        if claim is None:
            claim = self._claims[role, name] = Claim(self, role, name)
        task._hardened_claim = claim  # type: ignore[attr-defined]
        self._tasks.append(task)
        if len(self._tasks) > self._prune_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._prune_at = 2 * len(self._tasks) + _PRUNE_EVERY
        if name and self.closer is not None:
            self.follow_if_named(task)

    def disown(self, task: Task) -> None:
        """Leave a task to the application, with the streams that it has open."""
        vars(task).pop("_hardened_claim", None)
        self._tasks = [other for other in self._tasks if other is not task]
        if step := self._steps.pop(task, None):
            del self.ledger.steps[step]
        for stream in [stream for stream, opener in self.owned.items() if opener is task]:
            del self.owned[stream], stream.target._hardened_owner  # type: ignore[attr-defined]
            for field in list(vars(stream.target).values()):
                if isinstance(field, asyncio.Task) and claim_of(field):
                    self.disown(field)

    def follow_if_named(self, task: Task) -> None:
        """Give a tool or `on_exit` its line in the report, however it ends."""
        claim = claim_of(task)
        if claim and claim.name and claim.role is Role.WORK:
            self._step_for(task, claim)

    def tasks(self, *roles: Role) -> list[Task]:
        """The live tasks in these roles, or in any, apart from the one that closes."""
        self._tasks = [task for task in self._tasks if not task.done()]
        alive = [task for task in self._tasks if task is not self.closer]
        return [t for t in alive if not roles or ((c := claim_of(t)) and c.role in roles)]

    def open_activities(self) -> list[Any]:
        """Newest first. Upstream's `_closed` is set before the work; this link is cut after it."""
        return [a for a in reversed(self.activities) if a.agent._activity is a]

    def is_releasing(self, task: Task | None, target: object = None) -> bool:
        """Whether `task` is in the middle of releasing `target`, or anything."""
        steps = (step for step in self.ledger.steps if step.task is task and step.release)
        return any(target is None or step.target is target for step in steps)

    def note_span(self) -> None:
        """Called from inside upstream's close, whose span the degraded steps go under."""
        if self.span is None:
            self.span = trace.get_current_span()

    def unreleased(self) -> list[Step]:
        """Not toolsets: by now another session may have set them up again."""
        return [s for s in self.owned if s.pending and not s.running]

    def start_release(self, step: Step, release: Release | None = None) -> Task:
        """Attempt a release in a task of its own, which the close can stop waiting for."""
        action = release or step.release
        assert action is not None
        claimed = asyncio.Event()

        async def run() -> None:
            await claimed.wait()  # waits only under an eager task factory
            await action()

        task = asyncio.create_task(run(), name=f"release {step.name}")
        self.adopt(task, Role.BACKGROUND)
        step.follow(task)
        claimed.set()
        return task

    @contextlib.contextmanager
    def step(self, name: str, fraction: float = 0.5) -> Iterator[Step]:
        """Run upstream's code as a step of the close, which goes on if that hangs or raises."""
        step = Step(self.ledger, name, container=True)
        with (
            contextlib.suppress(Exception),
            self.deadline.share(fraction, step.note_cut),
            _stray_cancellation(),
            step,
        ):
            yield step

    def blame(self, task: Task, *, always: bool = False) -> list[Step]:
        """Put a task in the report as out of time, unless it merely waits for another."""
        claim = claim_of(task)
        steps = [step for step in self.ledger.running() if step.task is task]
        if claim and not steps and (always or stacks.component(stacks.of_task(task))):
            steps = [self._step_for(task, claim)]
            steps[0].started = min(steps[0].started, self.closing_since)
        for step in steps:
            step.note_cut()
        return steps

    def cancel(self, task: Task) -> None:
        """Cancel one of the session's tasks, but not an application's task that it awaits."""
        self.cancelled.add(task)
        awaited = waits.awaited_by(task)
        if isinstance(awaited, asyncio.Task):
            if not self.is_releasing(task):
                if waits.interrupt(task, asyncio.CancelledError()):
                    return
            elif claim_of(awaited) is None:  # the resource's own, such as an MCP client
                self.adopt(awaited, Role.BACKGROUND)
        try:
            task.cancel()
        except RecursionError:  # it waits, through others, for itself
            waits.interrupt(task, asyncio.CancelledError())

    def _step_for(self, task: Task, claim: Claim) -> Step:
        if task not in self._steps:
            frames = stacks.component(stacks.of_task(task))
            name = claim.name or (frames[0].name if frames else task.get_name())
            self._steps[task] = Step(self.ledger, name)
            self._steps[task].follow(task)
        return self._steps[task]


@contextlib.contextmanager
def _stray_cancellation() -> Iterator[None]:
    """Upstream awaits a hook's task directly, so cancelling the hook would end the close too."""
    try:
        yield
    except asyncio.CancelledError as error:
        if type(error) is not asyncio.CancelledError:
            raise


def claim_of(task: object) -> Claim | None:
    return getattr(task, "_hardened_claim", None)


def call_of(session: object) -> Call | None:
    call = getattr(session, "_hardened_call", None)
    return call if isinstance(call, Call) else None
