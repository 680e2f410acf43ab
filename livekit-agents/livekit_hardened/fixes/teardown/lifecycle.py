"""The session's entry points: starting a call, and starting or joining its close."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from livekit.agents import AgentSession, CloseEvent, CloseReason

from ... import budgets
from ...aio import stacks, waits
from ...aio.ledger import Step
from ...call.call import Call, call_for_start, call_of
from ...call.tasks import Task, claim_of
from ...patching import Original, Patch, Slot
from . import resources, tool_results
from .closing import Close, Request
from .releases import releasing
from .steps import closing_here, contained, note_close_span

_close = Slot[Close]("close")
_start_is_waiting = Slot[bool]("start_is_waiting")
_leaving_block = ContextVar("leaving_block", default=False)


async def _start(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    while (call := call_of(self)) and call.closer:
        _start_is_waiting.set(call, True)
        await asyncio.wait([call.closer])

    restarting = call is not None and call.ledger.close_has_begun
    if restarting or (self._closing_task and self._closing_task.done()):
        self._closing_task = None  # upstream keeps it, and then ignores the next shutdown()
    call = call_for_start(self)
    with contained(call, "listing the session's devices"):
        resources.note_own_io(call)

    # In the caller's task, whose trace context start() sets. A forced close ends it by an error.
    with call.deadline.share(budgets.UNWIND_SHARE):
        try:
            return await original(self, *args, **kwargs)
        except asyncio.CancelledError:
            # The close cancelled a task that start() awaited; its caller was not cancelled.
            if not call.forced or getattr(asyncio.current_task(), "cancelling", int)():
                raise
        finally:
            call.note_if_started()
    raise RuntimeError("the session was closed while start() was stuck")


async def _aclose_impl(
    original: Original, self: AgentSession[Any], *args: Any, reason: CloseReason, **kwargs: Any
) -> Any:
    upstream = functools.partial(original, self, *args, reason=reason, **kwargs)
    if (call := call_of(self)) is None:
        return await upstream()

    may_retry = call.closer is None and _asks_to_retry(self, reason)
    for _ in range(2):  # the second time only after a bug of ours
        with contained(call, "beginning the close"):
            if not call.ledger.close_has_begun:
                request = Request(reason, kwargs.get("drain", False), kwargs.get("error"))
                _close.set(call, Close(call, upstream, request)).begin()
            elif may_retry and (close := _close.get(call)) and close.needs_retry():
                close.begin()
            break
    if not call.ledger.close_has_begun:  # upstream's close is better than none
        return await upstream()
    if call.closer is not None:
        is_behind_a_start = _start_is_waiting.get(call)
        await _join(call, call.closer)
        if is_behind_a_start and call_of(self) is not call:  # as in the queue of upstream's lock
            return await _aclose_impl(original, self, *args, reason=reason, **kwargs)
    return None


def _asks_to_retry(session: AgentSession[Any], reason: CloseReason) -> bool:
    """A release may have side effects, so only the application's own `aclose()` repeats one."""
    is_implied = _leaving_block.get() or asyncio.current_task() is session._closing_task
    return reason is CloseReason.USER_INITIATED and not is_implied


async def _leave_block(original: Original, *args: Any, **kwargs: Any) -> Any:
    token = _leaving_block.set(True)
    try:
        return await original(*args, **kwargs)
    finally:
        _leaving_block.reset(token)


def _is_part_of(call: Call, task: Task) -> bool:
    claim = claim_of(task)
    return claim is not None and claim.call is call


def _has_own_code(task: Task) -> bool:
    return bool(stacks.component(stacks.of_task(task)))


async def _join(call: Call, closer: Task) -> None:
    """A caller that the close is waiting for must not wait in turn. That can begin at any time."""
    is_part_of_close = functools.partial(_is_part_of, call)
    caller = asyncio.current_task()
    if caller is None or is_part_of_close(caller):
        return
    with contained(call, "looking for a circular wait"):
        awaited_for, pause = 0.0, budgets.LOOK_EVERY / 2
        while not closer.done():
            is_awaited = waits.is_awaited(caller, is_part_of_close)
            awaited_for = awaited_for + budgets.LOOK_EVERY if is_awaited else 0.0
            # A task with code of its own may be awaited only briefly, and must not go on too early.
            if awaited_for > budgets.CIRCULAR_WAIT or (awaited_for and not _has_own_code(caller)):
                return
            pause = budgets.LOOK_EVERY if awaited_for else min(2 * pause, budgets.IDLE_LOOK_EVERY)
            await asyncio.wait([closer], timeout=pause)
        return
    await asyncio.wait([closer])


def _one_close_event(original: Original) -> Original:
    def emit(self: AgentSession[Any], event: str, arg: object, *args: Any, **kw: Any) -> None:
        if event == "close" and (call := closing_here(self)):
            _emit_close(call, functools.partial(original, self, event, arg, *args, **kw))
        elif args or kw:
            original(self, event, arg, *args, **kw)
        else:
            original(self, event, arg)

    return emit


def _emit_close(call: Call, emit: Callable[[], object]) -> None:
    if not call.close_event_sent:
        note_close_span(call)
        tool_results.record_tools(call)
        step = Step(call.ledger, "close handlers")
        with releasing(call, None), contextlib.suppress(Exception), step:
            call.note_close_event()
            if call.started:  # else a handler would bill for a call that never was
                emit()


def plan(patch: Patch) -> None:
    patch.require(AgentSession, "_started", "_closing", "_closing_task")
    patch.require(AgentSession, "_activity", "_next_activity", "_activity_lock")
    patch.require(CloseEvent, "reason", "error")
    patch.awaits(AgentSession, "_aclose_impl", reason=..., drain=..., error=...)
    patch.uses(AgentSession, None, "close")
    for closer in ("aclose", "_close_soon", "_on_error"):
        patch.uses(AgentSession, closer, "_aclose_impl")
    patch.wrap(AgentSession, "start", _start)
    patch.wrap(AgentSession, "_aclose_impl", _aclose_impl)
    patch.wrap(AgentSession, "__aexit__", _leave_block)
    patch.decorate(AgentSession, "emit", _one_close_event)
