"""Runs a long-lived coroutine again, in the same task, when it fails or ends early.

The task stays upstream's, so whatever cancels it on stock also ends a wait between two runs.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Generic, TypeVar

from ...aio.waiting import now
from ...patching import Original, Patch, Slot
from ...runtime import metrics
from ...runtime.logs import guard, log_own_error, logger

_Owner = TypeVar("_Owner")
_T = TypeVar("_T")

REOPEN = (0.1, 2.0, 4.0, 8.0, 8.0)
"""The waits for a loop that opens a stream each time it runs."""
CARRY_ON = (0.0, 0.02, 0.05, 0.1, *[0.2] * 16)
"""The waits for a loop that only loses the frame or event in hand."""
LAST_RESORT = 30.0
"""The wait after those, for a loop that the call can do without."""

_AT_ONCE = 0.05

_closed = Slot[bool]("closed")


class Loop(Generic[_Owner]):
    """One long-lived task. A subclass says when it is wanted, and what a restart needs."""

    name: ClassVar[str]
    waits: ClassVar[tuple[float, ...]] = CARRY_ON
    healthy_spell: ClassVar[float] = 2.0
    may_read_a_generator: ClassVar[bool] = False
    """One that has raised is finished, so a run that then ends at once is the same failure."""

    def __init__(self, owner: _Owner) -> None:
        """Called in the task that runs the loop."""
        self.owner = owner
        self.error: BaseException | None = None
        """What ended the latest run. None for an early end."""
        self.failing_since = 0.0
        """When it first failed since it was healthy, by `time.monotonic`."""
        self.is_exhausted = False
        """It reads a generator that has finished with that error."""
        self.is_reported = False
        """The application has been told that it keeps failing, since it was last healthy."""

    def is_wanted(self) -> bool:
        """False once it has been closed or replaced. A `finally` can hide the cancellation."""
        return not _closed.get(self.owner)

    def is_closing(self) -> bool:
        """A close may raise CancelledError in a task without calling its `cancel()`."""
        return False

    def ended_early(self) -> bool:
        """Whether returning was a fault. If not, its input has ended."""
        return False

    def was_healthy(self, seconds: float) -> bool:
        """Whether the run that has just failed makes up for the failures before it."""
        return seconds >= self.healthy_spell

    def is_repeatable(self) -> bool:
        """False if the error may be the application's way of stopping it."""
        return True

    def give_up(self, error: Exception) -> bool:
        """It keeps failing. Act on that, or return False to go on trying now and then."""
        return False

    def clean_up(self) -> None:
        """Stop what the failed run has left running, before the wait."""

    async def prepare(self) -> None:
        """Put right what it has left behind, after the wait. It may wait for input too."""

    async def keep_running(self, run: Callable[[], Awaitable[_T]]) -> _T:
        failures = 0
        while True:
            began = now()
            ended_by: BaseException | None = None
            try:
                result = await run()
            except (Exception, asyncio.CancelledError) as error:
                ended_by = error
            seconds = now() - began
            if isinstance(ended_by, Exception):
                await asyncio.sleep(0)  # an eager task is not yet where `is_wanted` looks for it
            try:
                ended_at_once = not ended_by and seconds < _AT_ONCE
                self.is_exhausted = self.may_read_a_generator and ended_at_once
                if self.is_exhausted:
                    ended_by, failures = self.error, max(failures, len(self.waits) - 1)
                if not self._has_failed(ended_by):
                    break
                self.error = ended_by
                if self.was_healthy(seconds):
                    failures, self.is_reported = 0, False
                if not failures:
                    self.failing_since = time.monotonic()
                failures += 1
                if (wait := self._next_wait(failures)) is None:
                    break
                self.clean_up()
            except Exception:
                log_own_error(f"restarting {self.name}")
                break
            await asyncio.sleep(wait)
            if not await self._get_ready():
                break
        if ended_by is not None:
            raise ended_by
        return result

    def _has_failed(self, error: BaseException | None) -> bool:
        cancelling = getattr(asyncio.current_task(), "cancelling", None)  # from Python 3.11
        if cancelling and cancelling():
            return False
        # Otherwise this came from a future that the loop awaited, and was not meant for it.
        if isinstance(error, asyncio.CancelledError) and (not cancelling or self.is_closing()):
            return False
        return self.is_wanted() and (error is not None or self.ended_early())

    def _next_wait(self, failures: int) -> float | None:
        error = self.error
        how = f"failed with {type(error).__name__}" if error else "ended early"
        cause = (
            error if isinstance(error, Exception) else RuntimeError(f"the {self.name} loop {how}")
        )
        is_repeatable = self.is_repeatable()
        if failures <= len(self.waits) and is_repeatable:
            wait = self.waits[failures - 1]
        elif self.give_up(cause) or not is_repeatable:
            logger.error("the %s loop %s; giving up on it", self.name, how, exc_info=error)
            return None
        else:
            wait = LAST_RESORT
        logger.warning(
            "the %s loop %s; restarting it in %g s", self.name, how, wait, exc_info=error
        )
        return wait

    async def _get_ready(self) -> bool:
        with guard(f"restarting {self.name}"):
            if not self.is_wanted():
                return False
            await self.prepare()
            if not self.is_wanted():
                return False
        metrics.LOOP_RESTARTS.record(loop=self.name)
        return True


def note_closed(self: object, *_: Any, **__: Any) -> None:
    _closed.set(self, True)


def supervise(patch: Patch, owner: type, method: str, kind: type[Loop[Any]]) -> None:
    """Run every call of the async `owner.method` as a loop of this kind."""

    def wrapper(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with guard(f"watching {kind.name}"):
            return kind(args[0]).keep_running(lambda: original(*args, **kwargs))
        return original(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(getattr(owner, method, None))
    patch.check(is_async, f"{owner.__name__}.{method} is no longer async")
    patch.wrap(owner, method, wrapper)
