"""Defect: `emit` logs a handler's error, unless it is a `TypeError` or a `CancelledError`. Those
end the task that emitted the event: the STT's reader, the VAD, a reply or a handoff.

Guarantee: they are logged too when LiveKit's code emits. The application's own `emit` still raises
them. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from livekit.rtc import EventEmitter

from ..patching import Original, Patch
from ..runtime.logs import logger
from ..session.state import call_of

# The last two stand for a callback or a task of ours, with no caller to raise to.
_NOT_THE_APPLICATION = ("livekit", "asyncio", "uvloop")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_emit_of(emitter: object, frame: FrameType) -> bool:
    return frame.f_code.co_name == "emit" and frame.f_locals.get("self") is emitter


def _callers(emitter: object, ours: FrameType) -> Iterator[FrameType]:
    """Without our wrappers or a subclass's `emit`, and only as far as the nearest handler."""
    frame = ours.f_back
    while frame and frame.f_code is not ours.f_code:
        if _package(frame) != "livekit_hardened" and not _is_emit_of(emitter, frame):
            yield frame
        frame = frame.f_back


def _livekit_emitted(emitter: object, event: object, ours: FrameType) -> bool:
    """A tracer's frames may come between, so then LiveKit's code must itself name the event."""
    for depth, frame in enumerate(_callers(emitter, ours)):
        if _package(frame) in _NOT_THE_APPLICATION:
            code = frame.f_code
            return depth == 0 or ("emit" in code.co_names and event in code.co_consts)
    return False


def _goes_in_close_report(emitter: object, event: object) -> bool:
    call = call_of(emitter)
    return event == "close" and call is not None and call.closer is not None


def _surviving_handlers(original: Original) -> Original:
    def emit(self: EventEmitter[Any], event: object, *args: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs and len(args) == 1:
                return original(self, event, args[0])
            return original(self, event, *args, **kwargs)
        except (TypeError, asyncio.CancelledError):  # nothing here waits, so it cancels no task
            is_livekits = _livekit_emitted(self, event, sys._getframe())
            if not is_livekits or _goes_in_close_report(self, event):
                raise
            logger.exception("a handler of the %r event failed; carrying on", event)
            return None

    return emit


def plan(patch: Patch) -> None:
    patch.decorate(EventEmitter, "emit", _surviving_handlers)
