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

from ...patching import Original, Patch, attached
from . import limits
from .chores import Chores


@dataclass
class _State:
    chores: Chores = field(default_factory=Chores)
    closes: int = 0


_state = attached("_hardened_state", lambda _: _State())


async def _maybe_close_connection(original: Original, self: Any, connection: Any) -> None:
    # No session's task: the pool is its provider's, and may serve others.
    closing = asyncio.create_task(original(self, connection), name="close of a pooled connection")
    await _state(self).chores.discard(closing, limits.FAILED_CLOSE_WAIT)


async def _get(original: Original, self: Any, **kwargs: Any) -> Any:
    state = _state(self)
    closes = state.closes
    connection = await original(self, **kwargs)
    if state.closes == closes:
        return connection
    self.remove(connection)
    await self._drain_to_close()
    raise APIConnectionError("the connection pool was closed", retryable=False)


async def _aclose(original: Original, self: Any) -> None:
    _state(self).closes += 1
    await original(self)
    await _state(self).chores.end()


def plan(patch: Patch) -> None:
    patch.require(ConnectionPool, "_drain_to_close", "remove")
    patch.wrap(ConnectionPool, "_maybe_close_connection")(_maybe_close_connection)
    patch.wrap(ConnectionPool, "get")(_get)
    patch.wrap(ConnectionPool, "aclose")(_aclose)
