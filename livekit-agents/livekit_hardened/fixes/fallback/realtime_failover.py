"""Defect: a swap between realtime models can end on a dead one or hang, drops context updates, and
opens sessions after its own has closed.

Guarantee: each model is tried once, in bounded time; updates are kept; nothing is left open.
Affects: 1.6.5, which introduced the adapter, and later.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from livekit.agents import APITimeoutError
from livekit.agents.llm import realtime_fallback_adapter as upstream

from ...patching import Original, Patch, attached
from ...settings import logger
from . import limits
from .chores import Chores, Task, end_tasks, spawn


@dataclass
class _State:
    chores: Chores = field(default_factory=Chores)
    swaps: set[Task] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    """The models that have failed since the last swap ended."""
    chat_ctx: Any = None
    """The latest update that came during a swap."""
    dying: asyncio.Future[Exception] | None = None
    """While a model is starting: resolves if it reports a fatal error."""
    retired: Any = None
    """The latest session that a swap has closed."""
    closed: bool = False


_state = attached("_hardened_state", lambda _: _State())


def _session(original: Original, self: Any, **kwargs: Any) -> Any:
    """Upstream opens only the first model, so each takes that place until one opens."""
    models = self._models
    for index, model in enumerate(models):
        self._models = [model, *models[1:]]
        try:
            session = original(self, **kwargs)
        except Exception:
            if index == len(models) - 1:
                raise
            logger.exception("%s failed to open, trying the next model", model.label)
            continue
        finally:
            self._models = models
        session._active_index = index
        for skipped in range(index):
            session._set_available(skipped, False)
        _state(session).failed.clear()
        return session


def _bind(original: Original, self: Any, child: Any) -> None:
    original(self, child)
    # The child is private to this session, and upstream's swap awaits these two without limit.
    child._update_session = partial(_start_child, self, child, child._update_session)
    child.aclose = partial(_close_child, self, child, child.aclose)


async def _start_child(session: Any, child: Any, update: Original, **settings: Any) -> None:
    state = _state(session)
    if not session._swapping:
        await update(**settings)
        return

    if (sent := state.chat_ctx) is not None:
        settings["chat_ctx"] = sent
    await _start_step(state, child, update(**settings))
    while state.chat_ctx is not sent:
        await _start_step(state, child, update(chat_ctx=(sent := state.chat_ctx)))


async def _start_step(state: _State, child: Any, step: Any) -> None:
    label = child.realtime_model.label
    dying = state.dying = asyncio.get_running_loop().create_future()
    starting = spawn(step, f"start of {label}")
    try:
        await asyncio.wait(
            [starting, dying], timeout=limits.REALTIME_START, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
        state.dying = None
        if not (finished := starting.done()):
            starting.cancel()
            state.chores.leave(starting)
    if dying.done():
        raise dying.result()
    if not finished:
        raise APITimeoutError(f"{label} did not start within {limits.REALTIME_START:g} s")
    starting.result()


async def _close_child(session: Any, child: Any, close: Original) -> None:
    state = _state(session)
    if child is state.retired:
        return
    if not session._swapping:
        await close()
        return
    state.retired = child
    closing = spawn(close(), f"close of {child.realtime_model.label}")
    await state.chores.discard(closing, limits.REALTIME_CLOSE_WAIT)


def _on_child_error(original: Original, self: Any, error: Any) -> None:
    dying = _state(self).dying
    if dying is None or error.recoverable:
        original(self, error)
    elif not dying.done():  # the swap under way moves on, and reports if no model is left
        dying.set_result(error.error)
        self.emit("error", error.model_copy(update={"recoverable": True}))


def _set_available(original: Original, self: Any, index: int, available: bool) -> None:
    if not available:
        _state(self).failed.add(index)
    original(self, index, available)


def _next_available_index(original: Original, self: Any, **kwargs: Any) -> Any:
    # A slow swap outlasts the cooldown, and would go back to dead models before trying the rest.
    for index in _state(self).failed if self._swapping else ():
        self._cooldown_deadline[index] = max(self._cooldown_deadline[index], time.time() + 0.01)
    return original(self, **kwargs)


async def _swap(original: Original, self: Any, *args: Any) -> None:
    state = _state(self)
    if state.closed:
        return

    async def swap() -> None:
        try:
            await original(self, *args)
        finally:
            state.swaps.discard(task)
            state.failed.clear()
            state.chat_ctx = None

    # A task of its own, so that closing can end it without cancelling restart_session()'s caller.
    task = spawn(swap(), "swap of realtime models")
    if self._swap_task is asyncio.current_task():
        self._swap_task = task  # so that an error just after it ends starts a new swap
    state.swaps.add(task)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _update_chat_ctx(original: Original, self: Any, chat_ctx: Any) -> None:
    if self._swapping:
        _state(self).chat_ctx = chat_ctx
    else:
        await original(self, chat_ctx)


async def _update_setting(name: str, original: Original, self: Any, *args: Any, **kw: Any) -> None:
    if self._active is _state(self).retired:  # the next model gets it when it starts
        setattr(self, f"_{name}", args[0] if args else kw[name])
    else:
        await original(self, *args, **kw)


async def _aclose(original: Original, self: Any) -> None:
    state = _state(self)
    state.closed = True
    self._adapter._sessions.discard(self)
    for task in (swaps := list(state.swaps)):
        task.cancel()
    await end_tasks(swaps)
    try:
        await original(self)
    finally:
        await state.chores.end()


def plan(patch: Patch) -> None:
    session = upstream._FallbackRealtimeSession
    patch.require(session, "_swapping", "_swap_task", "_active", "_active_index", "_adapter")
    patch.require(session, "_cooldown_deadline", "_instructions", "_tools")
    patch.require(upstream.RealtimeModelFallbackAdapter, "_models", "_sessions")
    patch.wrap(upstream.RealtimeModelFallbackAdapter, "session")(_session)
    patch.wrap(session, "_bind")(_bind)
    patch.wrap(session, "_on_child_error")(_on_child_error)
    patch.wrap(session, "_set_available")(_set_available)
    patch.wrap(session, "_next_available_index")(_next_available_index)
    patch.wrap(session, "_swap")(_swap)
    patch.wrap(session, "update_chat_ctx")(_update_chat_ctx)
    patch.wrap(session, "update_instructions")(partial(_update_setting, "instructions"))
    patch.wrap(session, "update_tools")(partial(_update_setting, "tools"))
    patch.wrap(session, "aclose")(_aclose)
