"""Asks a provider a second time when one of its streams is unusually silent.

The stream runs as on stock, beside one timer. If the second request gives output first, its task
takes the place of the stream's own, so the consumer keeps the object that it has. An adapter's
race knows nothing of this, except when to ask a backup.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar, cast

from livekit.agents import llm, tts

from ..aio.waiting import Task
from ..patching import Original, Patch, Slot
from ..runtime.logs import guard, logger
from ..session.call import claim_of
from ..session.tasks import note_cancelled
from . import limits
from .attempt import current_attempt
from .background import BackgroundTasks
from .hedging import hedge_delay
from .pace import BACKUP_DELAY, pace_of
from .repeatable import is_official

_Stream = TypeVar("_Stream", bound="llm.LLMStream | tts.ChunkedStream | tts.SynthesizeStream")

watch_of: Slot[Watch[Any]] = Slot("watch")
is_copy = Slot[bool]("copy")
"""On a stream that is another's second request, and shares its watch."""


class Watch(ABC, Generic[_Stream]):
    kind: ClassVar[str]

    def __init__(self, stream: _Stream, provider: Any) -> None:
        """Call it in the stream's own task, before its request is made."""
        self._stream, self._provider = stream, provider
        self._channel = cast(Any, stream._event_ch)
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._first: Task = asyncio.current_task()  # type: ignore[assignment]
        self._second: Task | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._attempt, self._pace = current_attempt(), pace_of(self.kind, provider)
        self._due_since = self._loop.time()
        self._delay, self._usual = self._choose_delays()
        watch_of.set(stream, self)
        # Not through `vars`, which would slow down every later use of the channel.
        self._channel.send_nowait = self._on_output

    @abstractmethod
    def _on_output(self, output: Any) -> None:
        """Stands in for `send_nowait` of the stream's channel."""

    @abstractmethod
    def _look(self) -> None:
        """The timer has fired."""

    def _choose_delays(self) -> tuple[float, float]:
        """For the first output, which the user may have chosen, and for any other."""
        attempt, timeout = self._attempt, self._stream._conn_options.timeout
        chosen = attempt.request.delay if attempt else hedge_delay(None)
        if chosen == math.inf or (attempt and attempt.is_probe):
            return math.inf, math.inf
        if attempt is None:
            usual = self._pace.delay(timeout)
            return usual if chosen is None else max(chosen, limits.LEAST_LOOK), usual
        usual = self._pace.delay(timeout, attempt.request.default_timeout)
        # At a chosen delay, the adapter asks a backup in our place.
        return usual if chosen is None or attempt.is_chain_step else math.inf, usual

    def _look_at(self, moment: float) -> None:
        if self._timer is None and moment < math.inf:
            self._timer = self._loop.call_at(moment, self._wake, moment, context=self._context)

    def _wake(self, moment: float) -> None:
        self._timer, now = None, self._loop.time()
        with guard("timing a request"):
            if self._first.done():
                self.end()
            elif now - moment > limits.BLOCKED:  # what arrived meanwhile has not been read yet
                self._look_at(now + limits.BLOCKED)
            else:
                self._look()

    def _has_come(self, moment: float) -> bool:
        """If not, it looks again then."""
        if moment > self._loop.time() + limits.TIMER_ERROR:
            self._look_at(moment)
            return False
        return True

    def _call_backup(self, wait: float = BACKUP_DELAY) -> None:
        if attempt := self._attempt:
            attempt.backup_at = min(attempt.backup_at, self._loop.time() + wait)
            attempt.on_news()

    def _ask_again(self, request: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._second is None and self._pace.take_extra():
            logger.info("%s has not answered; asking it again", self._provider.label)
            self._start_second(request())
            self._first.add_done_callback(self._drop_second)

    def _start_second(self, request: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            await asyncio.sleep(0)  # an eager factory has not returned the task yet
            await request

        name = f"{self._provider.label} request"
        self._second = self._context.copy().run(asyncio.create_task, run(), name=name)
        self._second.add_done_callback(_disregard_error)
        self._second.add_done_callback(lambda _: request.close())
        if claim := claim_of(self._first):
            claim.call.tasks.adopt(self._second, claim.role, claim.name, claim.serves)

    def _drop_second(self, _: object = None) -> None:
        second, self._second = self._second, None
        if second:
            _abandon(second)

    def _take_over(self, *, cancel: bool = True) -> None:
        """From now on the stream is the second request's, and ends as that does."""
        stream, channel, second = self._stream, self._channel, self._second
        assert second is not None
        self._second = None
        self.end()
        vars(stream)["_synthesize_task" if isinstance(stream, tts.ChunkedStream) else "_task"] = (
            second
        )
        second.add_done_callback(lambda _: channel.close())
        # The first request may still write to this, and its end closes it.
        stream._event_ch = type(channel)()
        self._first.add_done_callback(_disregard_error)
        if cancel:
            mute(stream)
            _abandon(self._first)
        if self._attempt:
            self._attempt.backup_at = math.inf

    def note_error(self, error: Exception, recoverable: bool) -> bool:
        """Returns whether it is recoverable. What follows an error is for upstream's retries."""
        if recoverable:
            self._call_backup(self._due_since + self._delay + BACKUP_DELAY - self._loop.time())
        self._delay = math.inf
        self._stop_timer()
        self._drop_second()
        return recoverable

    def end(self) -> None:
        self._stop_timer()
        self._drop_second()
        if watch_of.get(self._stream):
            del self._channel.send_nowait
            watch_of.clear(self._stream)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def mute(stream: object) -> None:
    """An error ends this stream's request, with no event and no retry."""

    def give_up(error: Exception, recoverable: bool) -> None:
        raise error

    vars(stream)["_emit_error"] = give_up


def unmute(stream: object) -> None:
    vars(stream).pop("_emit_error", None)


def _abandon(task: Task) -> None:
    if not task.done():
        note_cancelled([task])
        task.cancel()
        BackgroundTasks().finish_in_background(task, task.get_name(), may_fail=True)


def _disregard_error(task: Task) -> None:
    if not task.cancelled():
        task.exception()


def _main_task(watch: type[Watch[Any]], original: Original) -> Original:
    def main_task(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A stream of another class may do more than ask its provider, such as mask what it sends.
        if is_official(type(self).__module__) and not is_copy.get(self):
            with guard("watching a request"):
                provider = self._llm if watch.kind == "llm" else self._tts
                if is_official(type(provider).__module__):
                    watch(self, provider)
        return original(self, *args, **kwargs)

    return main_task


def _emit_error(
    original: Original, self: object, api_error: Exception, recoverable: bool, **kwargs: Any
) -> Any:
    if watch := watch_of.get(self):
        with guard("noting an error"):
            recoverable = watch.note_error(api_error, recoverable)
    return original(self, api_error, recoverable=recoverable, **kwargs)


def _note_close(self: object, *_: object, **__: object) -> None:
    if watch := watch_of.get(self):
        watch.end()


def watch_streams(patch: Patch, streams: type, watch: type[Watch[Any]]) -> None:
    patch.uses(streams, "__init__", "_main_task", "_event_ch", "add_done_callback")
    patch.decorate(streams, "_main_task", partial(_main_task, watch))
    patch.wrap(streams, "_emit_error", _emit_error)
    patch.before(streams, "aclose", _note_close)
