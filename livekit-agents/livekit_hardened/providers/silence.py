"""Enforces an adapter's timeout on a provider that accepts a request and then says nothing.

The timeout is raised inside the provider's own retry loop, so retry counts, error events and spans
are what they would be if the plugin had raised it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import Any

from livekit.agents import APITimeoutError, stt
from livekit.agents.tts import SynthesizedAudio

from ..aio import waits
from ..call.tasks import Role
from ..patching import Original, Patch, Slot, wrap_subclass
from . import limits
from .chores import Chores, spawn

current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)
_attempt = Slot["Attempt"]("attempt")


class Attempt:
    """One provider's turn at one request. Streams opened for it find it in their context."""

    def __init__(self, timeout: float, chores: Chores, probe: bool) -> None:
        self.timeout, self.chores, self.probe = timeout, chores, probe
        self.clock = asyncio.get_running_loop().time
        self.quiet_since = 0.0
        self.backlog = 0
        """How many inputs the provider had not read, when last looked at."""
        self.plays_until = 0.0
        """The loop time at which the audio given so far would have been played."""

    def note(self, output: object = None) -> None:
        """The provider has made progress, or has only now been given something to answer."""
        now = self.quiet_since = self.clock()
        if type(output) is SynthesizedAudio:
            self.plays_until = max(self.plays_until, now) + output.frame.duration

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        outer = current.get()
        current.set(self)
        try:
            yield
        finally:
            current.set(outer)

    async def watch(
        self,
        work: Coroutine[Any, Any, Any],
        label: str,
        owed: Callable[[], bool] = lambda: True,
        *,
        busy_timeouts: int = 1,
        poll: bool = True,
    ) -> Any:
        """Await `work`, until it has `owed` an answer for the timeout without giving an output.

        Without `poll`, the caller must `note` each moment at which an answer becomes owed.
        """
        loop, waiter = asyncio.get_running_loop(), asyncio.current_task()
        if waiter is None or not 0 < self.timeout < math.inf:
            return await work
        # A task of its own, so that failover need not wait for it to take its cancellation.
        name = f"{label} request"
        task = spawn(work, name, Role.SPEECH)
        if self.probe:
            self.chores.keep_probe(task, name)
        pause = min(limits.SILENCE_CHECK, self.timeout / 10) if poll else self.timeout
        self.quiet_since = busy_at = loop.time()
        awaited = None
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer, awaited, busy_at
            now = loop.time()
            since = self.quiet_since = self.quiet_since if owed() else now
            if awaited is not (awaited := waits.awaited_by(task)) and now - since > 1.5 * pause:
                busy_at = now
            ends = min(max(busy_at, since) + self.timeout, since + self.timeout * busy_timeouts)
            if now + 1e-6 >= ends and not task.done():
                silence = APITimeoutError(f"{label} was silent for {self.timeout:g} s")
                if waits.interrupt(waiter, silence):
                    return
            timer = loop.call_later(min(pause, max(ends - now, 0.001)), check)

        timer = loop.call_later(pause, check)
        try:
            return await task
        except BaseException as error:
            if not task.done():
                task.cancel()
                self.chores.finish_in_background(task, name)
                if isinstance(error, APITimeoutError):
                    await asyncio.wait([task], timeout=limits.FAILED_CLOSE_WAIT)
            raise
        finally:
            timer.cancel()


def watch_streams(
    patch: Patch,
    base: type,
    provider_field: str,
    relays: tuple[type, ...],
    owed: Callable[[Any, Attempt], Callable[[], bool]] = lambda *_: lambda: True,
    **options: Any,
) -> None:
    """Watch the streams of this kind that attempts open, apart from those that only relay."""

    def main_task(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, self, *args, **kwargs)
        if (attempt := current.get()) is None:
            return run()
        _attempt.set(self, attempt)
        return run() if isinstance(self, relays) else watched(run, self, attempt)

    async def watched(main: Original, self: Any, attempt: Attempt) -> None:
        current.set(None)  # whatever it opens in turn is its own business
        run, label, is_owed = self._run, getattr(self, provider_field).label, owed(self, attempt)
        self._run = lambda *args, **kwargs: attempt.watch(
            run(*args, **kwargs), label, is_owed, **options
        )
        try:
            await main()
        finally:
            del self._run

    async def aexit(
        original: Original, self: Any, exc_type: Any, exc: Any, *args: Any, **kw: Any
    ) -> Any:
        closing = original(self, exc_type, exc, *args, **kw)
        if not isinstance(exc, Exception) or (attempt := _attempt.get(self)) is None:
            return await closing
        # A failed provider's slow close would be dead air.
        name = f"close of {getattr(self, provider_field).label}"
        attempt.chores.finish_in_background(task := spawn(closing, name), name)
        await asyncio.wait([task], timeout=limits.FAILED_CLOSE_WAIT)
        return None

    patch.require(base, provider_field)
    patch.uses(base, "_main_task", "_run")
    patch.wrap(base, "_main_task", main_task, bare=True)
    patch.wrap(base, "__aexit__", aexit)


def _watch_provider(self: stt.STT[Any], *_: Any, **__: Any) -> None:
    if current.get() and not isinstance(self, (stt.StreamAdapter, stt.FallbackAdapter)):
        wrap_subclass(type(self), "_recognize_impl", _watched_recognize)


def _watched_recognize(original: Original, self: stt.STT[Any], *args: Any, **kwargs: Any) -> Any:
    if (attempt := current.get()) is None:
        return original(self, *args, **kwargs)

    async def request() -> Any:
        current.set(None)
        return await original(self, *args, **kwargs)

    # Its own count: under a stream adapter, the stream's events say nothing of this request.
    return Attempt(attempt.timeout, attempt.chores, attempt.probe).watch(request(), self.label)


def watch_recognize(patch: Patch) -> None:
    """Watch the requests that an attempt's stream makes through a stream adapter."""
    patch.uses(stt.STT, "recognize", "_recognize_impl")
    patch.before(stt.STT, "recognize", _watch_provider)
