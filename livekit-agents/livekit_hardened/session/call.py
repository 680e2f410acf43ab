"""One session, from a `start()` to its close."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..aio import internals
from ..aio.deadline import Deadline
from ..aio.ledger import Ledger, Step
from ..aio.report import CloseReport
from ..aio.waiting import Task, wait_until
from ..runtime.logs import guard, log_own_error
from .tasks import CLAIM_FIELD, Claim, Role, Tasks

if TYPE_CHECKING:
    from livekit.agents import AgentSession
    from livekit.agents.voice.agent_activity import AgentActivity

_T = TypeVar("_T")


class _Instances(dict[Callable[[], Any], Any]):
    def __missing__(self, kind: Callable[[], Any]) -> Any:
        return self.setdefault(kind, kind())


class _Part(Protocol):
    def __call__(self, kind: Callable[[], _T], /) -> _T: ...


class Parts:
    """Holds what only one fix needs, in a class of that fix's own."""

    def __init__(self) -> None:
        self.part: _Part = _Instances().__getitem__  # it is read some thirty times a turn
        """The one instance of a class, made on first use."""


class Call(Parts):
    def __init__(self, session: AgentSession[Any], previous: Call | None) -> None:
        super().__init__()
        self.session = session
        self.ledger = Ledger()
        self.deadline = Deadline()
        self.tasks = Tasks[Call](self, self.ledger)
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
        self.report: Callable[[], CloseReport | None] = lambda: earlier

    @property
    def closing(self) -> bool:
        return self.ledger.round > 0 or self.session._closing

    def note_activity(self, activity: AgentActivity) -> None:
        self.activities = [*reversed(self.open_activities()), activity]

    def open_activities(self) -> list[AgentActivity]:
        """Newest first. Upstream's `_closed` is set before the work; this link is cut after it."""
        return [a for a in reversed(self.activities) if a.agent._activity is a]

    def begin_close(self, closer: Task, report: Callable[[], CloseReport]) -> None:
        """`closer` runs the close, or a retry."""
        report_before = self.report

        def abandon() -> None:
            self.abandoned = True

        def undo_if_abandoned(_: Task) -> None:
            if self.closer is closer:
                self.end_close()
                self.report = report_before
                self.ledger.round -= 1

        self.ledger.begin_round()
        self.closer, self.report, self.abandoned = closer, report, False
        internals.on_cancel(closer, abandon)
        closer.add_done_callback(undo_if_abandoned)
        self.tasks.adopt(closer, Role.BACKGROUND)

    def end_close(self) -> None:
        self.closer = None
        self.deadline.lift()
        self.tasks.prune()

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


def claim_of(task: object) -> Claim[Call] | None:
    return getattr(task, CLAIM_FIELD, None)


def current_claim() -> Claim[Call] | None:
    """Set if a session owns the running task."""
    try:
        return getattr(asyncio.current_task(), CLAIM_FIELD, None)
    except RuntimeError:  # no loop in this thread
        return None
