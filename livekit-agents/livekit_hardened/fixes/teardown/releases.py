"""Watches each resource being released, so that one cannot hold up or break the others."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from livekit.agents import llm

from ...aio.ledger import Release, Step
from ...aio.waiting import Task, wait_until
from ...patching import Original, Slot, attached, upstream_is_at_least
from ...patching.objects import Wrapper, can_intercept, intercept
from ...session.call import Call, current_claim
from ...session.tasks import Role


class _Owner(NamedTuple):
    call: Call
    step: Step
    inline: bool
    undo: list[Callable[[], None]]


class _Pass(NamedTuple):
    """One go at releasing what a session or an activity shares."""

    call: Call
    holder: object
    seen: set[Step]


_owner = Slot[_Owner]("owner")
_users = attached("users", lambda _: weakref.WeakSet[Call]())
_pass: ContextVar[_Pass | None] = ContextVar("releasing", default=None)


def watch_owned(call: Call, target: object, name: str, *, inline: bool) -> None:
    """Watch a stream or connection that only this call uses, whichever task closes it.

    With `inline`, it is closed in the task that asks: it may have entered scopes there.
    """
    owner = _owner.get(target)
    if not can_intercept(target, "aclose") or (isinstance(owner, _Owner) and owner.call is call):
        return
    undo = owner.undo if isinstance(owner, _Owner) else [intercept(target, "aclose", _close_owned)]
    if upstream_is_at_least("1.9.0") and isinstance(target, llm.RealtimeSession):
        # It can then be released without its aclose().
        undo.append(intercept(target, "_release_and_close", _release_realtime))
    step = Step(call.ledger, name, functools.partial(_release, target), target=target)
    _owner.set(target, _Owner(call, step, inline, undo))
    claim = current_claim() if inline else None
    for_work = claim is not None and claim.role in (Role.WORK, Role.TOOLSET, Role.NODE)
    call.resources.own(step, asyncio.current_task() if claim else None, for_work=for_work)


def _stop_watching(target: object) -> None:
    if owner := _owner.get(target):
        _owner.clear(target)
        for undo in owner.undo:
            undo()


def watch_shared(call: Call, holder: object, target: object, name: str, method: str) -> Step | None:
    """Watch something that other sessions or agents may hold too, such as a toolset.

    A call to `method` counts as this holder's release only inside `releasing`.
    """

    async def again() -> None:
        with releasing(call, holder):
            await _release(target, method)

    step = call.resources.shared(holder, target, method)
    if step is None and can_intercept(target, method):
        step = Step(call.ledger, name, again, target=target)
        call.resources.share(holder, method, step, intercept(target, method, _SHARED[method]))
    return step


def leave_to_application(call: Call, task: Task) -> None:
    """Give up a task, with the streams that it has open."""
    for each in (*call.tasks.helpers_of(task), task):
        call.tasks.disown(each)
        for stream in call.resources.opened_by(each):
            call.resources.forget(stream)
            call.ledger.forget(stream)
            _stop_watching(stream.target)


def release_if_due(call: Call, step: Step, release: Release | None = None) -> Task | None:
    """Start an attempt in a task of its own, if this round has not made one."""
    is_due = step.due and (call.started or _was_opened_by(call, step.target))
    return call.start_release(step, release) if is_due else None


def _was_opened_by(call: Call, target: object) -> bool:
    """A start that failed may not have got to a toolset, or another session may be using it."""
    if not isinstance(target, llm.Toolset):
        return True
    kind = type(target)
    if kind.setup is llm.Toolset.setup and kind.aclose is not llm.Toolset.aclose:
        return False  # what it would close, the application opened
    users = users_of(target)
    return call in users and all(other is call or other.close_event_sent for other in users)


def users_of(toolset: object) -> weakref.WeakSet[Call]:
    """The calls that have set up this toolset, or its MCP server, and not closed it since."""
    return _users(getattr(toolset, "_mcp_server", None) or toolset)


@contextlib.contextmanager
def releasing(call: Call, holder: object | None) -> Iterator[None]:
    """Count the releases in this block as those of `holder`, or with None as nobody's."""
    outer = _pass.get()
    _pass.set(None if holder is None else _Pass(call, holder, set()))
    try:
        yield
    finally:
        _pass.set(outer)


async def _release(target: object, method: str = "aclose") -> None:
    """Release `target` on the close's own initiative, perhaps after an attempt was cut short."""
    # A task that an earlier attempt awaited and that ended badly would only raise again.
    server = getattr(target, "_mcp_server", None)
    for owner, field in ((target, "_metrics_task"), (server, "_client_task")):
        if isinstance(task := getattr(owner, field, None), asyncio.Future) and task.done():
            setattr(owner, field, asyncio.gather())
    if inspect.isawaitable(result := getattr(target, method)()):
        await result


async def _attempt_apart(call: Call, step: Step, release: Release) -> None:
    with call.guard("releasing a resource"):
        if attempt := release_if_due(call, step, release):
            with call.deadline.share():
                await wait_until([attempt])
        return
    if step.due:  # after a bug of ours
        with contextlib.suppress(Exception), call.deadline.share(), step:
            await release()


async def _close_owned(original: Original, self: object) -> None:
    owner = _owner.get(self)
    if owner is None or owner.step.task is asyncio.current_task():
        await original()
        return
    call, step, inline, _ = owner
    if call.closer and not inline:
        await _attempt_apart(call, step, original)
    elif step.attempts and step.running:  # a plugin closing itself from its own task
        await original()
    elif not step.attempts or step.outcome != "ok":  # else the close did it for a stuck task
        released = False
        try:
            with step:
                await original()
            released = True
        except Exception:
            if call.closer is None:
                raise
        finally:
            if not call.ledger.close_has_begun:
                _stop_watching(self)
                call.resources.forget(step, retry_at_close=not released)


async def _release_realtime(original: Original, self: object) -> asyncio.Future[Any]:
    """Upstream expects the future of the rest of the close, even if we gave up on its start."""
    rest: asyncio.Future[Any] = asyncio.gather()

    async def release() -> None:
        nonlocal rest
        rest = await original()

    await _close_owned(release, self)
    return rest


def _being_released(target: object, method: str) -> tuple[Call, Step] | None:
    if (found := _pass.get()) is None:
        return None
    call, holder, seen = found
    step = call.resources.shared(holder, target, method)
    if step is None or call.tasks.is_releasing(asyncio.current_task(), target):
        return None
    if call.ledger.close_has_begun and call.closer is None:  # a task that has outlived the close
        return None
    if step in seen and step.release:
        # Asked for twice in one pass, as when two toolsets share a third and count its users.
        step = Step(call.ledger, step.name, step.release, target=target)
    seen.add(step)
    return call, step


async def _close_shared(method: str, original: Original, self: object) -> None:
    if (found := _being_released(self, method)) is None:
        await original()
        return
    call, step = found

    async def release() -> None:
        await original()
        if isinstance(self, llm.Toolset):
            users_of(self).discard(call)

    if call.closer:
        await _attempt_apart(call, step, release)
    else:  # a handoff: only keep the record
        with step:
            await release()


def _detach_shared(original: Original, self: object) -> None:
    found = _being_released(self, "on_detached")
    if found is None or asyncio.current_task() is not found[0].closer:
        original()
        return
    with contextlib.suppress(Exception), found[1]:
        original()


_SHARED: dict[str, Wrapper] = {
    "aclose": functools.partial(_close_shared, "aclose"),
    "close": functools.partial(_close_shared, "close"),
    "on_detached": _detach_shared,
}
