"""The session's entry points: starting a call, and starting or joining its close."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from livekit.agents import AgentSession, CloseReason

from ...aio import internals, stacks
from ...aio.ledger import Step
from ...aio.waiting import Task, now, wait_until
from ...patching import Original, Patch
from ...runtime import budgets
from ...session import lifecycle
from ...session.call import Call, claim_of
from ...session.state import call_of, state_of
from . import resources, tool_results
from .closing import Close
from .releases import Watched, releasing
from .steps import closing_here, note_close_span

_leaving_block = ContextVar("leaving_block", default=False)


class _Latest:
    """Of a session."""

    close: Close | None = None


def _prepare(call: Call) -> None:
    session, latest = call.session, state_of(call.session).part(_Latest)
    ended = latest.close.call if latest.close and latest.close.call is not call else None
    if session._closing_task and (ended or session._closing_task.done()):
        session._closing_task = None  # upstream keeps it, and then ignores the next shutdown()
    if ended:
        # Not toolsets: by now another session may have set them up again.
        streams = ended.part(Watched).owned()
        call.part(Watched).left_over.extend(s for s in streams if s.pending and not s.running)
        latest.close = None
    resources.note_own_io(call)


async def _aclose_impl(
    original: Original, self: AgentSession[Any], *args: Any, reason: CloseReason, **kwargs: Any
) -> Any:
    upstream = functools.partial(original, self, *args, reason=reason, **kwargs)
    if (call := call_of(self)) is None:
        return await upstream()

    latest = state_of(self).part(_Latest)
    with call.guard("beginning the close"):
        if not call.ledger.round:
            drain, error = kwargs.get("drain", False), kwargs.get("error")
            latest.close = Close(call, upstream, reason, drain, error)
            latest.close.begin()
        elif call.closer is None and latest.close and _asks_to_retry(self, reason):
            latest.close.retry()
    if not call.ledger.round:  # after a bug of ours, upstream's close is better than none
        return await upstream()
    if call.closer is not None:
        is_behind_a_start = call.has_start_waiting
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


async def _join(call: Call, closer: Task) -> None:
    """A caller that the close is waiting for must not wait in turn. That can begin at any time."""

    def is_part_of_close(task: Task) -> bool:
        return (claim := claim_of(task)) is not None and claim.call is call

    caller = asyncio.current_task()
    if caller is None or is_part_of_close(caller):
        return
    with call.guard("looking for a circular wait"):
        awaited_for, pause = 0.0, budgets.LOOK_EVERY / 2
        while not closer.done():
            is_awaited = internals.is_awaited(caller, is_part_of_close)
            awaited_for = awaited_for + budgets.LOOK_EVERY if is_awaited else 0.0
            # A task with code of its own may be awaited only briefly, and must not go on too early.
            only_closes = is_awaited and not stacks.component(stacks.of_task(caller))
            if only_closes or awaited_for > budgets.CIRCULAR_WAIT:
                return
            pause = budgets.LOOK_EVERY if is_awaited else min(2 * pause, budgets.IDLE_LOOK_EVERY)
            await wait_until([closer], now() + pause)
        return
    await wait_until([closer])


def _emit_close(emit: Callable[[], object], call: Call, _: object) -> None:
    if not closing_here(call.session):
        emit()
    elif not call.close_event_sent:
        note_close_span(call)
        tool_results.record_tools(call)
        step = Step(call.ledger, "close handlers")
        with releasing(call, None), contextlib.suppress(Exception), step:
            call.note_close_event()
            if call.started:  # else a handler would bill for a call that never was
                emit()


def plan(patch: Patch) -> None:
    patch.uses(AgentSession, None, "close")
    patch.wrap(AgentSession, "__aexit__", _leave_block)
    lifecycle.on_start(patch, _prepare)
    lifecycle.around_close(patch, _aclose_impl, innermost=True)
    lifecycle.gate_event(patch, "close", _emit_close)
