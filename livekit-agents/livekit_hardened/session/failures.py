"""Keeps a failed turn or handoff from spreading, and tells the application of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from typing import Any, Literal

from livekit.agents import Agent, AgentSession, ErrorEvent
from pydantic import BaseModel, ConfigDict, Field

from ..patching import Original
from ..runtime.logs import logger

Kind = Literal["turn_error", "handoff_error"]


class WithoutErrorText(BaseModel):
    """Upstream sends `str(event.error)` to the room, so ours show only the exception's type."""

    model_config = ConfigDict(defer_build=True)

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        for name, value in super().__repr_args__():
            yield name, type(value).__name__ if isinstance(value, BaseException) else value


class AgentError(WithoutErrorText):
    """Has the fields of upstream's `LLMError` and its like, which existing handlers read."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    type: Kind
    timestamp: float
    label: str
    error: BaseException = Field(exclude=True)
    recoverable: bool


def report(
    session: AgentSession[Any],
    kind: Kind,
    agent: Agent,
    error: BaseException,
    *,
    recoverable: bool = True,
) -> None:
    """Emit an `error` event. Unlike a provider's error, it does not count towards a close."""
    details = AgentError(
        type=kind, timestamp=time.time(), label=agent.label, error=error, recoverable=recoverable
    )
    try:
        session.emit("error", ErrorEvent(error=details, source=agent))
    except Exception:
        logger.exception("a handler of the session's error event failed")


def after_any_outcome(
    original: Original,
    self: object,
    old_task: asyncio.Future[Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps a method that first awaits `old_task`: it waits its turn, but inherits no failure."""
    if old_task is not None and not old_task.done():
        old_task = asyncio.gather(old_task, return_exceptions=True)
    elif old_task is not None and (old_task.cancelled() or old_task.exception()):
        old_task = None
    return original(self, old_task, *args, **kwargs)
