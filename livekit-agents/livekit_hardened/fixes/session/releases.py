"""Watches each resource being released, so that one cannot hold up or break the others."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from ...cleanup.ledger import Release, Step
from ...patching import Original, wrap_outermost
from .call import Call, Holdings

_releasing: ContextVar[tuple[Call, Holdings, set[Step]] | None] = ContextVar(
    "releasing", default=None
)


def own(call: Call, target: Any, name: str, *, inline: bool) -> None:
    """Watch a stream or connection that only this call uses, whichever task closes it.

    With `inline`, it is closed in the task that asks: it may have entered scopes there.
    """
    owner = getattr(target, "__dict__", {}).get("_hardened_owner")
    if (owner is None or owner[0] is not call) and _watch(target, "aclose", _aclose_owned):
        step = Step(call.ledger, name, functools.partial(_release, target), target=target)
        target._hardened_owner = call, step, inline
        call.owned[step] = asyncio.current_task()


def hold(call: Call, holder: object, target: Any, name: str, method: str) -> Step | None:
    """Watch something that other sessions or agents may hold too, such as a toolset.

    A call to `method` counts as this holder's release only inside `releasing`.
    """

    async def again() -> None:
        with releasing(call, holder):
            await _release(target, method)

    holdings, key = call.holdings.setdefault(holder, {}), (id(target), method)
    wrapper = _on_detached if method == "on_detached" else functools.partial(_close_held, method)
    if key not in holdings and _watch(target, method, wrapper):
        holdings[key] = Step(call.ledger, name, again, target=target)
    return holdings.get(key)


@contextlib.contextmanager
def releasing(call: Call, holder: object | None) -> Iterator[None]:
    """Count the releases in this block as those of `holder`, or with None as nobody's."""
    outer = _releasing.get()
    _releasing.set(None if holder is None else (call, call.holdings.setdefault(holder, {}), set()))
    try:
        yield
    finally:
        _releasing.set(outer)


def _watch(target: object, method: str, wrapper: Callable[..., Any]) -> bool:
    """Route `method` of the target's class through `wrapper`. False if that would miss calls."""
    cls = type(target)
    current = getattr(cls, method, None)
    if type(current) is not FunctionType or method in getattr(target, "__dict__", (method,)):
        return False
    wrap_outermost(cls, method, functools.partial(_plain_calls, wrapper))
    return True


def _plain_calls(wrapper: Any, original: Original, self: object, *args: Any, **kwargs: Any) -> Any:
    """Upstream passes no arguments, so a call with any is the application's own."""
    return original(self, *args, **kwargs) if args or kwargs else wrapper(original, self)


async def _release(target: Any, method: str = "aclose") -> None:
    """Release `target` on the close's own initiative, perhaps after an attempt was cut short."""
    # A task that an earlier attempt awaited and that ended badly would only raise again.
    server = getattr(target, "_mcp_server", None)
    for owner, field in ((target, "_metrics_task"), (server, "_client_task")):
        if isinstance(task := getattr(owner, field, None), asyncio.Future) and task.done():
            setattr(owner, field, asyncio.gather())
    if inspect.isawaitable(result := getattr(target, method)()):
        await result


async def _attempt_apart(call: Call, step: Step, release: Release) -> None:
    if step.due:
        attempt = call.start_release(step, release)
        with call.deadline.share():
            await asyncio.wait([attempt])


async def _aclose_owned(original: Original, self: Any) -> None:
    call, step, inline = getattr(self, "_hardened_owner", (None, None, None))
    if call is None or step is None or step.task is asyncio.current_task():
        await original(self)
    elif call.closer and not inline:
        await _attempt_apart(call, step, functools.partial(original, self))
    elif step.running:  # a plugin closing itself from its own task
        await original(self)
    elif step.outcome != "ok":  # else the close has done it for a task that was stuck
        try:
            with step:
                await original(self)
        except Exception:
            if call.closer is None:
                raise
        finally:
            if not call.ledger.round:
                del call.owned[step], self._hardened_owner
                if step.outcome != "ok":
                    call.left_over.append(step)


def _held(target: object, method: str) -> tuple[Call, Step] | None:
    if (found := _releasing.get()) is None:
        return None
    call, holdings, seen = found
    step = holdings.get((id(target), method))
    if step is None or call.is_releasing(asyncio.current_task(), target):
        return None
    if call.ledger.round and call.closer is None:  # a task that has outlived the close
        return None
    if step in seen and step.release:
        # Asked for twice in one pass, as when two toolsets share a third and count its users.
        step = Step(call.ledger, step.name, step.release, target=target)
    seen.add(step)
    return call, step


async def _close_held(method: str, original: Original, self: object) -> None:
    if (found := _held(self, method)) is None:
        await original(self)
    elif found[0].closer:
        await _attempt_apart(*found, functools.partial(original, self))
    else:  # a handoff: only keep the record
        with found[1]:
            await original(self)


def _on_detached(original: Original, self: object) -> None:
    found = _held(self, "on_detached")
    if found is None or asyncio.current_task() is not found[0].closer:
        original(self)
        return
    with contextlib.suppress(Exception), found[1]:
        original(self)
