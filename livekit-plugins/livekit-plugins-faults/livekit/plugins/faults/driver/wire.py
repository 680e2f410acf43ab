"""What a network adds to a stand-in's points: timeouts, and errors that allow no retry."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from livekit.agents import APIConnectionError, APIError, APITimeoutError

from ..script import Faults

# The points at which a real client waits for its server, for at most `conn_options.timeout`. An STT
# that has connected has no such wait: silence is all that it hears from a caller who says nothing.
_WAITS = {
    "llm": ("request", "chunk"),
    "tts": ("synthesize", "stream", "frame"),
    "stt": ("connect", "recognize"),
}
# Those of OpenAI's realtime session, which takes no option for them.
_REALTIME_TIMEOUTS = {"reply": 10.0, "update": 5.0}
_IN_FLIGHT_SECONDS = 0.05

_timeout = contextvars.ContextVar[float | None]("timeout", default=None)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    """A stream that is built inside this block has the value in its tasks too."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def timeout(seconds: float) -> contextlib.AbstractContextManager[None]:
    return setting(_timeout, seconds)


class Wire:
    """Takes the place of `Faults` in one stand-in."""

    def __init__(self, faults: Faults, kind: str) -> None:
        self.opened, self.closed, self.passes = faults.opened, faults.closed, faults.passes
        self._faults, self._kind = faults, kind

    async def at(self, point: str) -> None:
        step = point.rpartition(".")[2]
        try:
            await self._faults.at(point, timeout=self._timeout_at(step))
        except APIError as error:
            if (self._kind, step) in (("llm", "chunk"), ("tts", "frame")):
                await asyncio.sleep(_IN_FLIGHT_SECONDS)  # what was sent before it still arrives
                if error.retryable and self._kind == "llm":  # a retry would repeat those words
                    kind = APITimeoutError if type(error) is APITimeoutError else APIConnectionError
                    raise kind(error.message, retryable=False) from error
            raise

    def _timeout_at(self, step: str) -> float | None:
        if self._kind == "realtime":
            return _REALTIME_TIMEOUTS.get(step)
        return _timeout.get() if step in _WAITS.get(self._kind, ()) else None
