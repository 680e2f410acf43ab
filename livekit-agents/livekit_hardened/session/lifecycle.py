"""The one wrapper on each of a session's `start`, close and `emit`, to which fixes subscribe.

A subscription takes effect with the rest of its fix. An error in a listener costs the call nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from livekit.agents import AgentSession

from ..aio.deadline import Share
from ..patching import Original, Patch
from ..runtime import budgets
from ..runtime.logs import log_own_error
from . import ownership
from .call import Call
from .state import call_of, state_of
from .tasks import Role

Listener = Callable[[Call, Any], object]
Gate = Callable[[Callable[[], object], Call, Any], object]

_starting: list[Callable[[Call], object]] = []
_closing: list[Callable[[Call], object]] = []
_closers: list[Callable[..., Any]] = []
_listeners: dict[str, list[Listener]] = {}
_gates: dict[str, Gate] = {}


def on_start(patch: Patch, listener: Callable[[Call], object]) -> None:
    """Before upstream's `start()`, once any earlier close has ended."""
    _subscribe(patch, lambda: _starting.append(listener))


def on_close(patch: Patch, listener: Callable[[Call], object]) -> None:
    """Each time that anyone asks for the close."""
    _subscribe(patch, lambda: _closing.append(listener))


def around_close(patch: Patch, wrapper: Callable[..., Any], *, innermost: bool) -> None:
    """Send each request for the close to `wrapper(close, session, ...)`."""
    patch.fits(AgentSession, "_aclose_impl", wrapper, skip=1)
    _subscribe(patch, lambda: _closers.insert(0 if innermost else len(_closers), wrapper))


def on_event(patch: Patch, event: str, listener: Listener) -> None:
    """Before the session's handlers, so that no error of theirs can skip it."""
    _subscribe(patch, lambda: _listeners.setdefault(event, []).append(listener))


def gate_event(patch: Patch, event: str, gate: Gate) -> None:
    """The handlers run only if `gate(emit, call, arg)` calls `emit`. An event has one gate."""
    on_event(patch, event, lambda *_: None)
    patch.on_commit(lambda: _gates.update({event: gate}))


def _subscribe(patch: Patch, change: Callable[[], object]) -> None:
    patch.include(plan)
    patch.on_commit(change)


def _tell(listeners: list[Callable[[Call], object]], call: Call) -> None:
    for listener in listeners:
        with call.guard("starting or closing a session"):
            listener(call)


async def _start(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    state = state_of(self)
    while state.call and state.call.closer:
        await state.call.wait_for_close()
    if (call := state.call) is None or call.ledger.round:
        call = state.call = Call(self, call)
    _tell(_starting, call)

    # In the caller's task, whose trace context start() sets. A forced close ends it by an error.
    with Share(call.deadline, budgets.UNWIND_SHARE):
        try:
            return await original(self, *args, **kwargs)
        except asyncio.CancelledError:
            # The close cancelled a task that start() awaited; its caller was not cancelled.
            if not call.forced or getattr(asyncio.current_task(), "cancelling", int)():
                raise
        finally:
            call.note_if_started()
    raise RuntimeError("the session was closed while start() was stuck")


async def _aclose_impl(original: Original, self: AgentSession[Any], *args: Any, **kw: Any) -> Any:
    if call := call_of(self):
        _tell(_closing, call)
    close = original
    for wrapper in _closers:
        close = partial(wrapper, close)
    try:
        return await close(self, *args, **kw)
    finally:
        if call and call.closer is None:  # else the close is still under way, and will end them
            with call.guard("ending the probes"):
                call.tasks.cancel_once(call.tasks.alive(Role.PROBE))


def _publishing(original: Original) -> Original:
    def emit(self: AgentSession[Any], event: str, arg: object, *args: Any, **kwargs: Any) -> Any:
        if event in _listeners and (call := call_of(self)):
            is_upstreams = getattr(arg, "type", None) == event  # anyone may emit anything
            for listener in _listeners[event] if is_upstreams else ():
                try:
                    listener(call, arg)
                except Exception:
                    log_own_error(f"following the {event} event")
            if gate := _gates.get(event):
                return gate(partial(original, self, event, arg, *args, **kwargs), call, arg)
        if args or kwargs:
            return original(self, event, arg, *args, **kwargs)
        return original(self, event, arg)

    return emit


def plan(patch: Patch) -> None:
    """For `Patch.include`: every session gets a `Call`, which knows its tasks."""
    ownership.plan(patch)
    for closer in ("aclose", "_close_soon", "_on_error"):
        patch.uses(AgentSession, closer, "_aclose_impl")
    patch.wrap(AgentSession, "start", _start)
    patch.wrap(AgentSession, "_aclose_impl", _aclose_impl)
    patch.decorate(AgentSession, "emit", _publishing)
