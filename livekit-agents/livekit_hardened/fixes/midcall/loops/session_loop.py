"""What the loops of a session share: whether the call needs them, and how it ends without one."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from livekit import rtc
from livekit.agents import AgentSession, CloseReason, ErrorEvent, stt, tts
from livekit.agents.utils.aio import Chan
from livekit.agents.voice.agent_activity import AgentActivity

from ....call import ownership
from ....call.call import call_of
from ....patching import Patch
from ....seams import upstream_is_at_least
from ....settings import logger
from .supervision import Loop

_Owner = TypeVar("_Owner")
_T = TypeVar("_T")

KEPT_SPEECH = 15.0
"""Seconds of the caller's latest audio that a reopened stream is given."""


class SessionLoop(Loop[_Owner]):
    error_type: ClassVar[type[stt.STTError | tts.TTSError]] = stt.STTError
    """A close event takes only upstream's errors: STT's for hearing, TTS's for speaking."""

    @property
    def session(self) -> AgentSession[Any] | None:
        raise NotImplementedError

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        """Whether the call is deaf or mute without it. If not, stock would carry on too."""
        return False

    def is_closing(self) -> bool:
        call = call_of(self.session)
        return call is not None and call.closing

    def give_up(self, error: Exception) -> bool:
        if (session := self.session) is None:
            return False
        if self.is_closing():
            return True
        if not self.is_needed_by(session):
            return False
        fatal = self.error_type(
            timestamp=time.time(), label=self.name, error=error, recoverable=False
        )
        try:
            session.emit("error", ErrorEvent(error=fatal, source=session))
        except TypeError:
            logger.exception("a handler of the 'error' event failed")
        # Not `_on_error`, which would let the first three pass. A deaf agent can finish speaking.
        can_speak = isinstance(fatal, stt.STTError)
        session._close_soon(reason=CloseReason.ERROR, drain=can_speak, error=fatal)
        return True


def is_listening(session: AgentSession[Any]) -> bool:
    return session.input.audio is not None and session.input.audio_enabled


def model_ends_turns(session: AgentSession[Any]) -> bool:
    """Such a realtime model needs neither an STT nor a VAD to answer."""
    activity = session._activity
    if activity is None or activity._rt_session is None:
        return False
    if upstream_is_at_least("1.6.8"):
        return activity._rt_turn_detection_enabled
    return activity._rt_session.realtime_model.capabilities.turn_detection


def duration(items: Sequence[object]) -> float:
    return sum(item.duration for item in items if isinstance(item, rtc.AudioFrame))


def take_latest(channel: Chan[_T], seconds: float) -> deque[_T]:
    """Empty the channel, and return the newest audio in it, with any flushes among that."""
    items = deque(channel.recv_nowait() for _ in range(channel.qsize()))
    excess = duration(items) - seconds
    while items and excess > 1e-6:
        excess -= duration([items.popleft()])
    return items


def keep_latest(channel: Chan[Any], seconds: float) -> float:
    """Drop the older audio from the channel, and return the seconds that it still holds."""
    items = take_latest(channel, seconds)
    for item in items:
        channel.send_nowait(item)
    return duration(items)


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    patch.require(AgentSession, "_activity")
    patch.calls(AgentSession, "_close_soon", reason=..., drain=..., error=...)
    patch.require(AgentActivity, "_rt_session")
    if upstream_is_at_least("1.6.8"):
        patch.require(AgentActivity, "_rt_turn_detection_enabled")
