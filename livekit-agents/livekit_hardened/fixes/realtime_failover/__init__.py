"""Defect: a swap between realtime models can end on a dead one or hang, drops context updates, and
opens sessions after its own has closed.

Guarantee: a swap ends on a model that works, or in an error, in bounded time; updates are kept;
nothing is left open.
Affects: 1.6.5, which introduced the adapter, and later.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from livekit.agents import APITimeoutError, llm
from livekit.agents.llm import realtime_fallback_adapter as upstream

from ...aio.waiting import Task, now, wait_until
from ...patching import Original, Patch, attached
from ...providers import limits
from ...providers.background import BackgroundTasks, end_tasks, spawn
from ...runtime.logs import guard, logger
from ...session import lifecycle
from .record import Record

_Adapter = upstream.RealtimeModelFallbackAdapter
_Session = upstream._FallbackRealtimeSession
_Child = llm.RealtimeSession[Any]
_SWAP = "swap of realtime models"
_SIGNS_OF_LIFE = ("metrics_collected", "remote_item_added", "input_speech_started")
_ANSWERS = ("generation_created", "input_audio_transcription_completed")


@dataclass
class _State:
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    swaps: set[Task] = field(default_factory=set)
    record: Record = field(default_factory=Record)
    chat_ctx: llm.ChatContext | None = None
    """The latest update that came during a swap."""
    dying: asyncio.Future[Exception] | None = None
    """While a model is starting: resolves if it reports a fatal error."""
    retired: _Child | None = None
    """The latest session that a swap has closed."""
    closed: bool = False


_state = attached("swaps", lambda _: _State())


def _session(original: Original, self: _Adapter, *args: Any, **kwargs: Any) -> Any:
    """Upstream opens only the first model, so each takes that place until one opens."""
    models = self._models
    for index, model in enumerate(models):
        self._models = [model, *models[1:]]
        try:
            session: _Session = original(self, *args, **kwargs)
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
        _state(session).record.end_swap()
        return session


def _adopt_child(self: _Session, child: _Child, *_: Any, **__: Any) -> None:
    """The child is private to this session, and upstream's swap awaits these two without limit."""
    vars(child).update(
        _update_session=partial(_start_child, self, child, child._update_session),
        aclose=partial(_close_child, self, child, child.aclose),
    )
    record = _state(self).record
    record.note_opened()

    def while_active(note: Callable[[], None], _: object) -> None:
        if child is self._active:
            note()

    for events, note in ((_SIGNS_OF_LIFE, record.note_life), (_ANSWERS, record.note_answer)):
        for event in events:
            child.on(event, partial(while_active, note))


def _generate_reply(original: Original, self: _Session, *args: Any, **kwargs: Any) -> Any:
    """A model need not emit an event for a reply that it was asked for."""

    def note(reply: asyncio.Future[Any]) -> None:
        state = _state(self)
        if reply.cancelled():
            if not state.swaps:  # the caller or the application has interrupted it
                state.record.reply_is_owed = False
        elif reply.exception() is None:
            state.record.note_answer()

    reply = original(self, *args, **kwargs)
    if asyncio.isfuture(reply):
        reply.add_done_callback(note)
    return reply


async def _start_child(session: _Session, child: _Child, update: Original, **settings: Any) -> None:
    state = _state(session)
    if not session._swapping:
        await update(**settings)
        return

    if (sent := state.chat_ctx) is not None:
        settings["chat_ctx"] = sent
    limit = state.record.start_limit(session._active_index, _rested(session))
    await _start_step(session, child, update(**settings), limit)
    while state.chat_ctx is not sent:
        await _start_step(session, child, update(chat_ctx=(sent := state.chat_ctx)), limit)


async def _start_step(session: _Session, child: _Child, step: Any, limit: float) -> None:
    state, label = _state(session), child.realtime_model.label
    dying = state.dying = asyncio.get_running_loop().create_future()
    starting = spawn(step, name := f"start of {label}")
    try:
        await wait_until([starting, dying], now() + limit, first=True)
    finally:
        state.dying = None
        if not (finished := starting.done()):
            starting.cancel()
            state.background.finish_in_background(starting, name)
    if dying.done():
        raise dying.result()
    if not finished:
        state.record.note_slow_start(session._active_index)
        raise APITimeoutError(f"{label} did not start within {limit:g} s")
    starting.result()


async def _close_child(session: _Session, child: _Child, close: Original) -> None:
    state = _state(session)
    if child is state.retired:
        return
    if not session._swapping:
        await close()
        return
    state.retired = child
    name = f"close of {child.realtime_model.label}"
    state.background.finish_in_background(closing := spawn(close(), name), name)
    limit = limits.REALTIME_CLOSE_WAIT if state.record.is_outage else limits.BACKGROUND_CLOSE
    await wait_until([closing], now() + limit)


def _on_child_error(
    original: Original, self: _Session, error: llm.RealtimeModelError, *args: Any, **kw: Any
) -> None:
    dying = _state(self).dying
    _state(self).record.note_error()
    if dying is None or error.recoverable:
        original(self, error, *args, **kw)
    elif not dying.done():  # the swap under way moves on, and reports if no model is left
        dying.set_result(error.error)
        self.emit("error", error.model_copy(update={"recoverable": True}))


def _note_failure(self: _Session, index: int, available: bool, *_: Any, **__: Any) -> None:
    if not available:
        _state(self).record.note_failure(index)


def _rested(session: _Session) -> list[int]:
    states = enumerate(zip(session._available, session._cooldown_deadline, strict=True))
    return [index for index, (available, until) in states if available or until <= time.time()]


def _steer_choice(
    original: Original, self: _Session, *args: Any, exclude_current: bool = False, **kwargs: Any
) -> Any:
    """Upstream takes the first model whose cooldown is over, so the choice is made by those."""
    deadlines = self._cooldown_deadline
    if not exclude_current:  # else the application is switching, and no model has failed
        with guard("choosing a realtime model"):
            chosen = _state(self).record.worth_trying(_rested(self), is_swapping=self._swapping)
            self._cooldown_deadline = [
                0 if i in chosen else math.inf for i in range(len(deadlines))
            ]
    try:
        return original(self, *args, exclude_current=exclude_current, **kwargs)
    finally:
        self._cooldown_deadline = deadlines


async def _swap(
    original: Original, self: _Session, target_index: int, was_speaking: bool, *args: Any, **kw: Any
) -> None:
    state = _state(self)
    if state.closed:
        return

    # The model that was to say it again may never have come up.
    was_speaking = state.record.reply_is_owed = was_speaking or state.record.reply_is_owed

    async def swap() -> None:
        try:
            await original(self, target_index, was_speaking, *args, **kw)
        finally:
            state.record.end_swap()
            state.chat_ctx = None

    # A task of its own, so that closing can end it without cancelling restart_session()'s caller.
    task = spawn(swap(), _SWAP)
    if self._swap_task is asyncio.current_task():
        self._swap_task = task  # so that an error just after it ends starts a new swap
    state.swaps.add(task)
    task.add_done_callback(state.swaps.discard)
    await wait_until([task])
    if not task.cancelled():
        task.result()


async def _update_chat_ctx(
    original: Original, self: _Session, chat_ctx: llm.ChatContext, *args: Any, **kw: Any
) -> None:
    if self._swapping:
        _state(self).chat_ctx = chat_ctx
    else:
        await original(self, chat_ctx, *args, **kw)


async def _update_setting(
    name: str, original: Original, self: _Session, *args: Any, **kw: Any
) -> None:
    if self._active is _state(self).retired:  # the next model gets it when it starts
        setattr(self, f"_{name}", args[0] if args else kw[name])
    else:
        await original(self, *args, **kw)


async def _aclose(original: Original, self: _Session, *args: Any, **kwargs: Any) -> None:
    state = _state(self)
    state.closed = True
    self._adapter._sessions.discard(self)
    for task in (swaps := list(state.swaps)):
        task.cancel()
    await end_tasks(dict.fromkeys(swaps, _SWAP))
    try:
        await original(self, *args, **kwargs)
    finally:
        await state.background.end()


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    patch.uses(_Session, "_swap", "_bind", "_update_session", "aclose", "_next_available_index")
    patch.wrap(_Adapter, "session", _session)
    patch.after(_Session, "_bind", _adopt_child)
    patch.wrap(_Session, "generate_reply", _generate_reply)
    patch.wrap(_Session, "_on_child_error", _on_child_error)
    patch.before(_Session, "_set_available", _note_failure)
    patch.wrap(_Session, "_next_available_index", _steer_choice)
    patch.wrap(_Session, "_swap", _swap)
    patch.wrap(_Session, "update_chat_ctx", _update_chat_ctx)
    for setting in ("instructions", "tools"):
        patch.wrap(_Session, f"update_{setting}", partial(_update_setting, setting))
    patch.wrap(_Session, "aclose", _aclose)
