"""One provider's attempt at one request: how it ended, or for how long it has been silent.

It only observes. What follows from a silence is for the race to decide.
"""

from __future__ import annotations

import asyncio
import enum
import math
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from ..aio.waiting import Task
from ..patching import Patch
from . import limits
from .health import Health
from .plugins import awaited_by_plugin, report_usage

# Every task that an attempt starts inherits this, even those of the application's event handlers,
# which may outlive it by hours. So it is weak, and never a reason to cancel anything.
_current: ContextVar[weakref.ref[Attempt] | None] = ContextVar("attempt", default=None)


def current_attempt() -> Attempt | None:
    reference = _current.get()
    return None if reference is None else reference()


class OutputDue(enum.IntEnum):
    """Whether a provider should be giving output now."""

    NO = enum.auto()
    LIKELY = enum.auto()
    """Enough to ask the next provider too, but not to give up on this one."""
    CERTAINLY = enum.auto()


class _Request(Protocol):
    """What an attempt needs of `request.Request`."""

    health: Health
    timeout: float
    default_timeout: float
    delay: float | None
    look_every: float
    plays_until: float
    in_tool_chain: bool
    has_resumed: bool

    def order(self) -> list[Any]: ...
    def output_due(self, attempt: Attempt) -> OutputDue: ...
    def usage_of(self, loser: Attempt, **fields: Any) -> object | None: ...


class Attempt:
    task: Task

    def __init__(
        self,
        request: _Request,
        provider: Any,
        *,
        is_probe: bool = False,
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        self.request, self.provider, self.is_probe = request, provider, is_probe
        self.is_chain_step = request.in_tool_chain and provider is request.order()[0]
        """It goes on from its own provider's tool call."""
        self.reporter = request.health.reporter(
            provider, probe=is_probe, chain_step=self.is_chain_step
        )
        self.name = f"{provider.label} request"
        self.stream: Any = None
        """The provider's own, once it is open."""
        self.held: list[Any] = []
        """What it has given so far, which the consumer gets if it wins."""
        self.error: Exception | None = None
        self.has_led = False
        """The consumer has been given its output."""
        self.is_retrying = False
        """It has reported an error, and given nothing since."""
        self.is_owed_retry = False
        """Stock would have retried it, and we turned to a backup."""
        self.is_closing = False
        self.is_complete = False
        """Its output was read to the end, so an error can only be that of its close."""
        self.is_extra = False
        """It was asked while another was running."""
        self.is_raced = is_probe
        """Stock would not have made it, or not have cancelled it. So its metrics are our doing."""
        self.due = OutputDue.CERTAINLY
        self.backup_at = math.inf
        """Set by the watch on its stream, once that has found it unusually silent."""
        self._now = asyncio.get_running_loop().time
        self._began = self.due_since = self.certain_since = self._now()
        self._received_at = -math.inf
        self._awaited: object = None
        self.on_news, self._outer = on_news, current_attempt()
        self._has_begun = self._has_metrics = False

    def begin(self) -> None:
        """Call it in the attempt's own task."""
        _current.set(weakref.ref(self))
        self.task = asyncio.current_task() or self.task  # an eager factory has not returned it yet
        self._has_begun = True

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.on_news()

    def hold(self, output: Any) -> None:
        self.held.append(output)
        self._received_at = self._now()

    def note_output(self) -> None:
        self.due_since = self.certain_since = self._now()
        self.is_retrying, self.backup_at = False, math.inf

    def observe(self, blocked: float = 0.0) -> None:
        """Bring its clocks up to date. The event loop has just been held up for `blocked`."""
        if self.task.done():
            return
        now, request = self._now(), self.request
        was, self.due = self.due, OutputDue.NO if self.is_complete else request.output_due(self)
        # A clock runs only between two looks that both find output due.
        due, earliest = min(was, self.due), min(now, request.plays_until)
        since = self.due_since + blocked if due >= OutputDue.LIKELY else now
        self.due_since = min(now, max(since, earliest))
        since = self.certain_since + blocked if due is OutputDue.CERTAINLY else now
        self.certain_since = min(now, max(since, earliest))
        self._received_at = min(now, self._received_at + blocked)
        if (
            now - self.due_since + limits.TIMER_ERROR < request.look_every
        ):  # it may still be sending the request
            self._awaited = None
            return
        awaited = awaited_by_plugin(self._plugin_task())
        if self._awaited is not None and awaited is not self._awaited:
            self._received_at = now
        self._awaited = awaited

    @property
    def silence(self) -> float:
        """For how long output has been due, with nothing arriving."""
        return self._now() - self.silent_since

    @property
    def silent_since(self) -> float:
        return max(self.due_since, self._received_at)

    def times_out_at(self, timeout: float) -> float:
        """The timeout starts again whenever it is seen to receive, up to a limit."""
        if self.is_retrying:  # that is no sign of an answer
            return self.due_since + timeout
        latest = self.due_since + limits.RECEIVING_TIMEOUTS * self.request.timeout
        return min(self.silent_since + timeout, latest)

    def _plugin_task(self) -> Task:
        fields = vars(self.stream) if self.stream is not None else {}
        if "_fallback_adapter" in fields:  # a race within this one, which wakes up to keep time
            return self.task
        # A subclass may skip upstream's __init__, and then has no task.
        return fields.get("_task") or fields.get("_synthesize_task") or self.task

    def _with_outer(self) -> Iterator[Attempt]:
        """An adapter may be a provider of another."""
        attempt: Attempt | None = self
        while attempt is not None:
            yield attempt
            attempt = attempt._outer

    def count_usage(self, _: object = None) -> None:
        """Its task was cancelled. Upstream reports no usage for most requests that end so."""
        if self._has_metrics or not self._has_begun:
            return
        report_usage(self.provider, self._now() - self._began, partial(self.request.usage_of, self))


def _note_metrics(self: object, event: str, *args: Any, **_: object) -> None:
    """Upstream reports -1 for the time to an output that never came, which would spoil a mean."""
    if event != "metrics_collected" or not args or (current := current_attempt()) is None:
        return
    for attempt in current._with_outer():
        attempt._has_metrics = True
        for field in ("ttft", "ttfb"):
            if attempt.is_raced and getattr(args[0], field, 0) < 0:
                setattr(args[0], field, args[0].duration)


def _note_error(
    self: object, api_error: Exception, recoverable: bool, *_: object, **__: object
) -> None:
    if recoverable and (attempt := current_attempt()):
        attempt.is_retrying = True
        attempt.on_news()


def _note_open(self: object, *_: object, **__: object) -> None:
    attempt = current_attempt()
    if attempt and attempt.stream is None and attempt.task is asyncio.current_task():
        attempt.stream, attempt._awaited = self, None
        if attempt.is_probe and (task := attempt._plugin_task()) is not attempt.task:
            attempt.request.health.background.keep_probe(task, attempt.name)


def _note_close(self: object, exc_type: Any, exc: Any, *_: object, **__: object) -> None:
    """To learn of a failure only after the stream's close, which may be slow, would be dead air."""
    if (attempt := current_attempt()) and attempt.stream is self:
        attempt.is_closing, attempt.is_complete = True, exc is None
        if isinstance(exc, Exception):
            attempt.fail(exc)


def follow(patch: Patch, provider: type, *streams: type) -> None:
    """Let attempts see what providers of this kind, and their streams, do."""
    patch.before(provider, "emit", _note_metrics)
    for source in streams or [provider]:
        patch.before(source, "_emit_error", _note_error)
    for stream in streams:
        patch.before(stream, "__aenter__", _note_open)
        patch.before(stream, "__aexit__", _note_close)
