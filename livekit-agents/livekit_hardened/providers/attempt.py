"""One provider's attempt at one request: how long it has been silent, and its signs of life.

It only observes. What follows from a silence is for the race to decide.
"""

from __future__ import annotations

import asyncio
import enum
import math
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from livekit.agents.metrics.base import Metadata

from ..aio import waits
from ..call.tasks import Task
from ..patching import Original, Patch, Slot, log_own_error
from . import limits
from .background import spawn

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator, Callable

    from .health import HealthReporter
    from .race import Race


def has_come(moment: float, now: float) -> bool:
    return moment <= now + 1e-6  # a timer may fire a rounding error early


class Debt(enum.IntEnum):
    """Whether a provider should be giving output now."""

    NONE = enum.auto()
    LIKELY = enum.auto()
    """Enough to ask the next provider too, but not to give up on this one."""
    CERTAIN = enum.auto()


class _Tag:
    """Marks the tasks that an attempt starts, at any remove. They may outlive it by hours.

    The application's event handlers inherit it too, so it is never a reason to end anything.
    """

    def __init__(self, attempt: Attempt, outer: _Tag | None) -> None:
        self.attempt: Attempt | None = attempt
        self.outer = outer
        """That of an enclosing adapter's attempt."""


_tag: ContextVar[_Tag | None] = ContextVar("attempt", default=None)
_attempt_of = Slot["Attempt"]("runner")


class Attempt:
    task: Task
    """Runs the request as far as its first content."""

    def __init__(self, race: Race[Any], place: int, reporter: HealthReporter, now: float) -> None:
        self.race, self.place, self.reporter = race, place, reporter
        self.provider = reporter.provider
        self.name = f"{self.provider.label} request"
        self.outputs: AsyncGenerator[Any, None] | None = None
        self.held: list[Any] = []
        """What it has given so far, which the consumer gets if it wins."""
        self.stream: Any = None
        """The provider's own, once it is open."""
        self.errored = False
        """It has reported an error, though it may be retrying."""
        self.closing = False
        self.is_complete = False
        """Its stream was read to the end, so an error can only be that of its close."""
        self.stalled = False
        self.began = now
        self.expected_since = now
        """Since when its debt has been at least likely, with no output."""
        self.owed_since = now
        """The same, for a certain debt."""
        self._active_at, self._looked_at = -math.inf, now
        self._asked = False
        self._waits: set[object] | None = None
        self._tag = _Tag(self, _tag.get())

    def begin(self) -> None:
        """Call it in the attempt's own task."""
        _tag.set(self._tag)
        self.task = asyncio.current_task() or self.task  # an eager factory has not returned it yet
        self._asked = True

    def end(self) -> None:
        self._tag.attempt = self._tag.outer = self._waits = None

    def note_output(self, now: float) -> None:
        self.expected_since = self.owed_since = self._looked_at = now
        self._waits = None

    def observe(self, now: float, blocked: float, debt: Debt) -> None:
        """`blocked` is how long the event loop has just been held up."""
        if debt is Debt.NONE:
            self.note_output(now)
            return
        self.expected_since = min(now, self.expected_since + blocked)
        self.owed_since = min(now, self.owed_since + blocked) if debt is Debt.CERTAIN else now
        self._active_at = min(now, self._active_at + blocked)
        if has_come(self._looked_at + self.race.timeout / limits.LOOKS_PER_TIMEOUT, now):
            self.look_for_activity(now)

    def overdue_at(self, hedge_delay: float | None) -> float:
        """When the next provider should be asked too."""
        if hedge_delay is not None:
            return -math.inf if self.errored else self.expected_since + hedge_delay
        if self.errored:  # its retries are no sign of an answer
            return self.expected_since + self.race.timeout
        return self.silent_at()

    def silent_at(self) -> float:
        """When it will have been silent for its whole timeout."""
        return self._timeout_at(self.expected_since, limits.RECEIVING_TIMEOUTS)

    def stalled_at(self) -> float:
        return self._timeout_at(self.owed_since, limits.LAST_TIMEOUT)

    def hopeless_at(self) -> float:
        """When it fails, if it has given no content. A probe does so sooner: nobody needs it."""
        if self.race.is_probe:
            return self._timeout_at(self.owed_since, limits.RECEIVING_TIMEOUTS)
        return self.owed_since + limits.LAST_TIMEOUT * self.race.timeout

    def _timeout_at(self, since: float, most_timeouts: int) -> float:
        """The timeout starts again whenever it is seen to receive, up to a limit."""
        timeout = self.race.timeout
        return min(max(since, self._active_at) + timeout, since + most_timeouts * timeout)

    def look_for_activity(self, now: float) -> None:
        """A plugin that is receiving wakes up, so one of its tasks waits for something new.

        One pass over the loop's tasks serves every attempt that is being looked at.
        """
        found: dict[Attempt, set[object]] = {self: set()}
        for task in asyncio.all_tasks():
            context = waits.context_of(task)
            tag = None if context is None else context.get(_tag)
            while tag is not None and tag.attempt is not None:
                found.setdefault(tag.attempt, set()).add(waits.awaited_by(task))
                tag = tag.outer
        for attempt, waiting_for in found.items():
            if attempt._waits is not None and attempt._waits != waiting_for:
                attempt._active_at = now
            if attempt._waits is not None or attempt is self:
                attempt._waits, attempt._looked_at = waiting_for, now

    def count_usage(self, usage_of: Callable[..., object | None]) -> None:
        """It has been cancelled. Upstream reports no usage for most requests that end so."""
        provider, reported = self.provider, False
        fields = {
            "label": provider.label,
            "request_id": "",
            "timestamp": time.time(),
            "duration": self.task.get_loop().time() - self.began,
            "metadata": Metadata(model_name=provider.model, model_provider=provider.provider),
        }

        def note(*_: object) -> None:
            nonlocal reported
            reported = reported or _tag.get() is self._tag

        def report(_: Task) -> None:
            try:
                provider.off("metrics_collected", note)
                if self._asked and not reported and (usage := usage_of(self, **fields)):
                    provider.emit("metrics_collected", usage)
            except Exception:
                log_own_error("counting a cancelled request")

        provider.on("metrics_collected", note)
        self.task.add_done_callback(report)


def _current() -> Attempt | None:
    tag = _tag.get()
    return None if tag is None else tag.attempt


def _note_error(*_: object, **__: object) -> None:
    if attempt := _current():
        attempt.errored = True
        attempt.race.ticker.hurry()


def follow_errors(patch: Patch, base: type) -> None:
    patch.before(base, "_emit_error", _note_error)


def follow_streams(patch: Patch, base: type, task_field: str) -> None:
    """Show each attempt the stream of this kind that its own task enters."""

    def enter(self: object, *_: object, **__: object) -> None:
        attempt = _current()
        if attempt and attempt.stream is None and attempt.task is asyncio.current_task():
            attempt.stream = self
            _attempt_of.set(self, attempt)
            # A subclass may skip upstream's __init__, and then has no task.
            if attempt.race.is_probe and (task := vars(self).get(task_field)):
                attempt.race.health.background.keep_probe(task, attempt.name)

    def leave(original: Original, self: object, exc_type: Any, exc: Any, *a: Any, **kw: Any) -> Any:
        closing = original(self, exc_type, exc, *a, **kw)
        if (attempt := _attempt_of.get(self)) is None:
            return closing
        _attempt_of.clear(self)
        attempt.closing, attempt.is_complete = True, exc is None
        failed = attempt.stalled or isinstance(exc, Exception)
        return _close_in_background(attempt, closing) if failed else closing

    patch.require(base, task_field)
    patch.awaits(base, "__aexit__", ..., ..., ...)
    patch.before(base, "__aenter__", enter)
    patch.wrap(base, "__aexit__", leave)
    follow_errors(patch, base)


async def _close_in_background(attempt: Attempt, closing: Any) -> None:
    """A failed provider's slow close would be dead air."""
    name = f"close of {attempt.provider.label}"
    attempt.race.health.background.finish_in_background(task := spawn(closing, name), name)
    await asyncio.wait([task], timeout=limits.FAILED_CLOSE_WAIT)
