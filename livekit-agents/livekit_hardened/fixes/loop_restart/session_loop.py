"""What the loops of a session share: whether the call needs them, and how a loss is reported."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from livekit import rtc
from livekit.agents import AgentSession, CloseReason, ErrorEvent, stt, tts
from livekit.agents.utils.aio import Chan, ChanClosed

from ...patching import upstream_is_at_least
from ...runtime.logs import logger
from ...session.failures import WithoutErrorText
from ...session.state import call_of, state_of
from .supervision import Loop

_Owner = TypeVar("_Owner")
_T = TypeVar("_T")

KEPT_SPEECH = 15.0
"""Seconds of the caller's latest audio that a reopened stream is given."""


class Heard:
    """How a session has last understood its caller."""

    transcripts = 0
    typed_at = -math.inf


def heard_by(session: AgentSession[Any]) -> Heard:
    return state_of(session).part(Heard)


class CannotHear(WithoutErrorText, stt.STTError):
    """One of upstream's types, since handlers and the close event expect those."""


class CannotSpeak(WithoutErrorText, tts.TTSError):
    """Likewise."""


class SessionLoop(Loop[_Owner]):
    error_type: ClassVar[type[CannotHear | CannotSpeak]] = CannotHear

    @property
    def session(self) -> AgentSession[Any] | None:
        raise NotImplementedError

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        """Whether the call is deaf or mute without it. If not, stock would carry on too."""
        return self.error_type is CannotSpeak

    def is_closing(self) -> bool:
        call = call_of(self.session)
        return call is not None and call.closing

    def give_up(self, error: Exception) -> bool:
        if (session := self.session) is None:
            return False
        if self.is_closing():
            return True
        if self.is_reported or not self.is_needed_by(session):
            return False
        is_deaf = self.error_type is CannotHear
        if is_deaf and heard_by(session).typed_at >= self.failing_since:
            return False  # the caller has found another way to be understood
        self.is_reported = True
        fatal = self.error_type(
            timestamp=time.time(), label=self.name, error=error, recoverable=False
        )
        try:
            session.emit("error", ErrorEvent(error=fatal, source=_source(session, is_deaf=is_deaf)))
        except TypeError:
            logger.exception("a handler of the 'error' event failed")
        if is_deaf:
            return False  # the call may live on key presses, or only make an announcement
        # Not `_on_error`, which would let the first three pass.
        session._close_soon(reason=CloseReason.ERROR, error=fatal)
        return True


def _source(session: AgentSession[Any], *, is_deaf: bool) -> object:
    """The provider that hears or speaks, as in upstream's own errors of that type."""
    providers = session._activity or session
    return (providers.stt if is_deaf else providers.tts) or providers.llm or session


def is_listening(session: AgentSession[Any]) -> bool:
    """Not while the agent is being replaced, which is how applications change to another STT."""
    if (handoff := session._update_activity_atask) is not None and not handoff.done():
        return False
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


def _is_sound(item: object) -> bool:
    return isinstance(item, rtc.AudioFrame) and any(item.data)


def holds_sound(channel: Chan[Any]) -> bool:
    return any(map(_is_sound, channel._queue))


async def wait_for_sound(channel: Chan[Any]) -> None:
    """Until then a new stream is of no use. It could only fail again, or replay a test's script."""
    if not holds_sound(channel):
        with contextlib.suppress(ChanClosed):
            while not _is_sound(first := await channel.recv()):
                pass
            for item in (first, *take_latest(channel, KEPT_SPEECH)):
                channel.send_nowait(item)


def note_typing(self: AgentSession[Any], *_: Any, user_input: object = None, **__: Any) -> None:
    if user_input:
        heard_by(self).typed_at = time.monotonic()
