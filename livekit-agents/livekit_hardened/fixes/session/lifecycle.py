"""The session's entry points: starting a call, and starting or joining its close."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

from livekit.agents import AgentSession

from ...cleanup import budgets, stacks, waits
from ...cleanup.ledger import Step
from ...patching import Original, Patch
from .call import Call, call_of, claim_of
from .closing import Close
from .guards import closing_here
from .releases import releasing
from .resources import SESSION_PARTS


async def _start(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = call_of(self)
    while call and call.closer:
        await asyncio.wait([call.closer])
        call = call_of(self)

    if call is None or call.ledger.round:
        if call or (self._closing_task and self._closing_task.done()):
            self._closing_task = None  # upstream keeps it, and then ignores the next shutdown()
        call = self._hardened_call = Call(self, call)
        self._hardened_close = None

    # In the caller's task, whose trace context start() sets. A forced close ends it by an error.
    with call.deadline.share(budgets.UNWIND_SHARE):
        try:
            return await original(self, *args, **kwargs)
        except asyncio.CancelledError:
            # The close cancelled a task that start() awaited; its caller was not cancelled.
            if not call.forced or getattr(asyncio.current_task(), "cancelling", int)():
                raise
    raise RuntimeError("the session was closed while start() was stuck")


async def _aclose_impl(original: Original, self: Any, **request: Any) -> None:
    if (call := call_of(self)) is None:
        await original(self, **request)
        return

    if not call.ledger.round:
        self._hardened_close = Close(call, functools.partial(original, self, **request), request)
        self._hardened_close.begin()
    elif call.closer is None and (report := call.report()) and not report.complete:
        self._hardened_close.begin()

    def is_part_of_close(task: asyncio.Task[Any]) -> bool:
        claim = claim_of(task)
        return claim is not None and claim.call is call

    # A caller that the close is waiting for must not wait in turn. That can begin at any time.
    closer, caller = call.closer, asyncio.current_task()
    if closer is None or caller is None or is_part_of_close(caller):
        return
    # A task with code of its own may be awaited only briefly, and must not go on too early.
    patience = budgets.CIRCULAR_WAIT if stacks.component(stacks.of_task(caller)) else 0.0
    awaited_for, pause = 0.0, budgets.REPEAT * 5
    while not closer.done():
        awaited_for = awaited_for + pause if waits.is_awaited(caller, is_part_of_close) else 0.0
        if awaited_for > patience:
            return
        await asyncio.wait([closer], timeout=pause)


def _emit(original: Original, self: Any, event: str, *args: Any, **kwargs: Any) -> None:
    if event != "close" or (call := closing_here(self)) is None:
        original(self, event, *args, **kwargs)
    elif not call.announced:
        call.announced = True
        call.note_span()
        step = Step(call.ledger, "close handlers")
        with releasing(call, None), contextlib.suppress(Exception), step:
            original(self, event, *args, **kwargs)


def plan(patch: Patch) -> None:
    patch.require(AgentSession, "_started", "_closing", "_closing_task", *SESSION_PARTS)
    patch.require(AgentSession, "_activity", "_next_activity", "_activity_lock")
    patch.wrap(AgentSession, "start")(_start)
    patch.wrap(AgentSession, "_aclose_impl")(_aclose_impl)
    patch.wrap(AgentSession, "emit")(_emit)
