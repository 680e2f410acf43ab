"""The session's entry points: starting a call, and starting or joining its close."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from livekit.agents import AgentSession, CloseReason

from ...aio import internals, stacks
from ...aio.ledger import Step
from ...aio.waiting import Task, now, wait_until
from ...patching import Original, Patch
from ...runtime import budgets
from ...session import lifecycle
from ...session.call import Call, claim_of
from ...session.state import call_of
from . import resources, tool_results
from .closing import Close, Request
from .releases import releasing
from .steps import closing_here, note_close_span

_leaving_block = ContextVar("leaving_block", default=False)


@dataclass
class _Latest:
    close: Close | None = None


def _prepare(call: Call) -> None:
    session, is_new_call = call.session, call.is_restart and not call.started
    if session._closing_task and (is_new_call or session._closing_task.done()):
        session._closing_task = None  # upstream keeps it, and then ignores the next shutdown()
    resources.note_own_io(call)


async def _aclose_impl(
    original: Original, self: AgentSession[Any], *args: Any, reason: CloseReason, **kwargs: Any
) -> Any:
    upstream = functools.partial(original, self, *args, reason=reason, **kwargs)
    if (call := call_of(self)) is None:
        return await upstream()

    may_retry = call.closer is None and _asks_to_retry(self, reason)
    for _ in range(2):  # the second time only after a bug of ours
        with call.guard("beginning the close"):
            if not call.ledger.close_has_begun:
                request = Request(reason, kwargs.get("drain", False), kwargs.get("error"))
                close = call.part(_Latest).close = Close(call, upstream, request)
                close.begin()
            elif may_retry and (earlier := call.part(_Latest).close) and earlier.needs_retry():
                earlier.begin()
            break
    if not call.ledger.close_has_begun:  # upstream's close is better than none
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
    with call.guard("looking for a circular wait"):
        awaited_for, pause = 0.0, budgets.LOOK_EVERY / 2
        while not closer.done():
            is_awaited = internals.is_awaited(caller, is_part_of_close)
            awaited_for = awaited_for + budgets.LOOK_EVERY if is_awaited else 0.0
            # A task with code of its own may be awaited only briefly, and must not go on too early.
            if awaited_for > budgets.CIRCULAR_WAIT or (awaited_for and not _has_own_code(caller)):
                return
            pause = budgets.LOOK_EVERY if awaited_for else min(2 * pause, budgets.IDLE_LOOK_EVERY)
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
