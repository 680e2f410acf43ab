"""Defect: a dead socket that hangs on close blocks `ConnectionPool.get`, and a socket whose
handshake spans `aclose()` is never closed.

Guarantee: neither. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import APIConnectionError
from livekit.agents.utils import ConnectionPool

from ..patching import Original, Patch, attached
from ..providers import limits
from ..providers.background import BackgroundTasks


@dataclass
class _State:
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    closes: int = 0


_state = attached("pool", lambda _: _State())


async def _close_one(original: Original, self: ConnectionPool[Any], *args: Any, **kw: Any) -> None:
    # No session's task: the pool is its provider's, and may serve others.
    closing = asyncio.create_task(original(self, *args, **kw))
    _state(self).background.finish_in_background(closing, "close of a pooled connection")
    await asyncio.wait([closing], timeout=limits.FAILED_CLOSE_WAIT)


async def _get(original: Original, self: ConnectionPool[Any], *args: Any, **kwargs: Any) -> Any:
    state = _state(self)
    closes = state.closes
    connection = await original(self, *args, **kwargs)
    if state.closes == closes:
        return connection
    self.remove(connection)
    await self._drain_to_close()
    raise APIConnectionError("the connection pool was closed", retryable=False)


async def _aclose(original: Original, self: ConnectionPool[Any], *args: Any, **kwargs: Any) -> None:
    _state(self).closes += 1
    await original(self, *args, **kwargs)
    await _state(self).background.end()


def plan(patch: Patch) -> None:
    patch.awaits(ConnectionPool, "_drain_to_close")
    patch.calls(ConnectionPool, "remove", ...)
    patch.wrap(ConnectionPool, "_maybe_close_connection", _close_one)
    patch.wrap(ConnectionPool, "get", _get)
    patch.wrap(ConnectionPool, "aclose", _aclose)
