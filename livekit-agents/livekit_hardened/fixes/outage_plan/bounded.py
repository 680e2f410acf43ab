"""Whatever the plan waits for may be the thing that is down."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ...aio.waiting import now, wait_until
from ...providers.background import spawn
from ...session.tasks import Role

_T = TypeVar("_T")


async def within(seconds: float, work: Coroutine[Any, Any, _T]) -> _T:
    """Raises `TimeoutError` on time, even if `work` is slow to end."""
    task: asyncio.Task[_T] = spawn(work, "a step of the outage plan", Role.PROBE)
    try:
        await wait_until([task], now() + seconds)
    finally:
        is_late = task.cancel()
    if is_late or task.cancelled():
        raise TimeoutError
    return task.result()
