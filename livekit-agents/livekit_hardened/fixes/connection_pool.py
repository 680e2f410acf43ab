"""Defect: a dead socket that hangs on close blocks `ConnectionPool.get`, and a socket whose
handshake spans `aclose()` is never closed.

Guarantee: neither. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from livekit.agents.utils import ConnectionPool

from ..aio.waiting import Task, now, wait_until
from ..patching import Original, Patch, attached
from ..providers import limits
from ..providers.background import BackgroundTasks


@dataclass
class _State:
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    closes: int = 0
    late: set[Any] = field(default_factory=set)
    """Connections in use that were being made when the pool was closed."""
    closing: list[Task] | None = None
    """During `aclose()`: the closes that it has begun."""


_state = attached("pool", lambda _: _State())


def _in_background(pool: ConnectionPool[Any], work: Coroutine[Any, Any, None]) -> Task:
    # No session's task: the pool is its provider's, and may serve others.
    task = asyncio.create_task(work)
    _state(pool).background.finish_in_background(task, "close of a pooled connection")
    return task


async def _close_one(original: Original, self: ConnectionPool[Any], *args: Any, **kw: Any) -> None:
    task = _in_background(self, original(self, *args, **kw))
    if (closing := _state(self).closing) is not None:
        closing.append(task)
    await wait_until([task], now() + limits.FAILED_CLOSE_WAIT)


async def _get(original: Original, self: ConnectionPool[Any], *args: Any, **kwargs: Any) -> Any:
    state = _state(self)
    closes = state.closes
    connection = await original(self, *args, **kwargs)
    if state.closes != closes:
        state.late.add(connection)
    return connection


def _close_if_late(self: ConnectionPool[Any], conn: Any, *_: object, **__: object) -> None:
    if conn in (late := _state(self).late):
        late.remove(conn)
        self.remove(conn)
        _in_background(self, self._drain_to_close())


async def _aclose(original: Original, self: ConnectionPool[Any], *args: Any, **kwargs: Any) -> None:
    state, closing = _state(self), list[Task]()
    state.closes, state.closing = state.closes + 1, closing
    try:
        await original(self, *args, **kwargs)
    finally:
        state.closing = None
    await wait_until(closing, now() + limits.BACKGROUND_CLOSE)  # stock would wait for ever
    await state.background.end()


def plan(patch: Patch) -> None:
    patch.wrap(ConnectionPool, "_maybe_close_connection", _close_one)
    patch.wrap(ConnectionPool, "get", _get)
    patch.after(ConnectionPool, "put", _close_if_late)
    patch.after(ConnectionPool, "remove", _close_if_late)
    patch.wrap(ConnectionPool, "aclose", _aclose)
