"""One session, from a `start()` to its close."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..aio import internals
from ..aio.deadline import Deadline
from ..aio.ledger import Ledger, Release, Step
from ..aio.report import CloseReport
from ..aio.waiting import Task, wait_until
from ..runtime.logs import guard, log_own_error
from .resources import Resources
from .tasks import CLAIM_FIELD, Claim, Role, Tasks

if TYPE_CHECKING:
    from livekit.agents import AgentSession
    from livekit.agents.voice.agent_activity import AgentActivity

_T = TypeVar("_T")


class Parts:
    """Holds what only one fix needs, in a class of that fix's own."""

    def __init__(self) -> None:
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[[], _T]) -> _T:
        """The one instance of `kind`, made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        part: _T = self._parts[kind]
        return part


class Call(Parts):
    def __init__(self, session: AgentSession[Any], previous: Call | None) -> None:
        super().__init__()
        self.session = session
        self.is_restart = previous is not None
        self.ledger = Ledger()
        self.deadline = Deadline()
        self.tasks = Tasks[Call](self, self.ledger)
        self.resources: Resources = Resources(previous.resources if previous else None)
        self.activities: list[AgentActivity] = []

        self.closer: Task | None = None
        """The task that runs the close or a retry, while one is under way."""
        self.has_start_waiting = False
        """The session is to be started again as soon as that has ended."""
        self.forced = False
        self.close_event_sent = False
        self.started = False
        """`start()` has succeeded, so a `close` event is owed."""
        self.abandoned = False
        """The task that closes has itself been cancelled, as when its loop is ending."""
        self.work_limit = self.limit = math.inf
        """The loop times by which work is cancelled and closing has ended, whatever the budgets."""
        earlier = previous.report() if previous else None
        self._report: Callable[[], CloseReport | None] = lambda: earlier

    @property
    def closing(self) -> bool:
        return self.ledger.close_has_begun or self.session._closing

    def report(self) -> CloseReport | None:
        return self._report()

    def note_activity(self, activity: AgentActivity) -> None:
        self.activities = [*reversed(self.open_activities()), activity]

    def forget_activity(self, activity: AgentActivity) -> None:
        self.activities.remove(activity)

    def open_activities(self) -> list[AgentActivity]:
        """Newest first. Upstream's `_closed` is set before the work; this link is cut after it."""
        return [a for a in reversed(self.activities) if a.agent._activity is a]

    def begin_close(self, closer: Task, report: Callable[[], CloseReport]) -> None:
        """`closer` runs the close, or a retry."""
        report_before = self._report
        self.ledger.begin_round()
        self.closer, self._report = closer, report

        def abandon() -> None:
            self.abandoned = True

        def undo_if_abandoned(_: Task) -> None:
            if self.closer is closer:
                self.end_close()
                self._report = report_before
                self.ledger.withdraw_round()

        self.abandoned = False
        internals.on_cancel(closer, abandon)
        closer.add_done_callback(undo_if_abandoned)
        self.tasks.adopt(closer, Role.BACKGROUND)

    def end_close(self) -> None:
        self.closer = None
        self.deadline.lift()

    async def wait_for_close(self) -> None:
        self.has_start_waiting = True
        await wait_until([self.closer] if self.closer else [])

    def note_if_started(self) -> None:
        """Upstream clears its own flag during the close."""
        self.started = self.started or self.session._started

    def note_forced(self) -> None:
        self.forced = True

    def note_close_event(self) -> None:
        self.close_event_sent = True

    def guard(self, place: str) -> guard:
        """A bug of ours in this block shows in the report of a close too."""
        return guard(place, self.note_own_error)

    def note_own_error(self, place: str) -> None:
        log_own_error(place)
        if self.closer is not None:
            Step(self.ledger, f"livekit-agents-hardened: {place}").fail()

    def hurry(self, *, work_until: float, closed_by: float) -> None:
        """Shorten the close, whether under way or still to come, and any retries."""
        self.work_limit, self.limit = min(self.work_limit, work_until), min(self.limit, closed_by)

    def start_release(self, step: Step, release: Release | None = None) -> Task:
        """Attempt a release in a task of its own, which the close can stop waiting for."""
        action = release or step.release
        assert action is not None
        claimed = asyncio.Event()

        async def run() -> None:
            await claimed.wait()  # waits only under an eager task factory
            await action()

        task = asyncio.create_task(run(), name=f"release {step.name}")
        claimed.set()
        step.follow(task)
        with self.guard("adopting a task"):
            self.tasks.adopt(task, Role.BACKGROUND)
        return task


def claim_of(task: object) -> Claim[Call] | None:
    return getattr(task, CLAIM_FIELD, None)


def current_claim() -> Claim[Call] | None:
    """Set if a session owns the running task."""
    try:
        return getattr(asyncio.current_task(), CLAIM_FIELD, None)
    except RuntimeError:  # no loop in this thread
        return None
