"""Defect: a close waits for an STT's last transcript, but not for a realtime model's.

Guarantee: one that is owed gets `session_close_transcript_timeout` too.
Affects: every supported release.
"""

from __future__ import annotations

import math
import time
from typing import Any

from livekit.agents import llm
from livekit.agents.voice.agent_activity import AgentActivity

from ..aio.waiting import Alarm, now
from ..patching import Original, Patch, attached
from ..runtime import budgets
from ..runtime.logs import guard
from ..session.state import call_of

OVERDUE = 5.0
"""A transcription that fails has no event, so after this long a transcript is no longer owed."""


class _Transcripts:
    def __init__(self) -> None:
        self.announced = 0
        """Less those that have come. Some models announce one only afterwards."""
        self.is_partial = False
        self.promised_at = -math.inf
        self.is_expected = True
        self.arrived = Alarm()

    def are_owed(self, model: llm.RealtimeSession[Any]) -> bool:
        if (self.announced > 0 or self.is_partial) and now() < self.promised_at + OVERDUE:
            return True
        # A turn that the session ended is not announced. It is an item that has no words yet.
        recent = (m for m in model.chat_ctx.messages() if m.created_at > time.time() - OVERDUE)
        return any(message.role == "user" and not message.content for message in recent)


_transcripts = attached("realtime_transcripts", lambda _: _Transcripts())


def _note_start(self: AgentActivity, *_: Any, **__: Any) -> None:
    state = _transcripts(self)
    if state.announced < 0 or now() > state.promised_at + OVERDUE:
        state.announced = 0


def _note_stop(self: AgentActivity, ev: llm.InputSpeechStoppedEvent, *_: Any, **__: Any) -> None:
    if ev.user_transcription_enabled:
        state = _transcripts(self)
        state.announced, state.promised_at = state.announced + 1, now()


def _note_words(
    self: AgentActivity, ev: llm.InputTranscriptionCompleted, *_: Any, **__: Any
) -> None:
    state = _transcripts(self)
    state.is_partial = not ev.is_final
    if ev.is_final:
        state.announced -= 1
        state.arrived.ring()
    else:
        state.promised_at = now()


def _note_error(self: AgentActivity, error: object, *_: Any, **__: Any) -> None:
    if isinstance(error, llm.RealtimeModelError) and not error.recoverable:
        _transcripts(self).is_expected = False


async def _stop_speaking(original: Original, self: AgentActivity, *args: Any, **kw: Any) -> None:
    """Once this has returned no reply can begin, and the model is still listened to."""
    await original(self, *args, **kw)
    session, model = self.session, self._rt_session
    if not (session._closing and model and model.realtime_model.capabilities.user_transcription):
        return
    with guard("waiting for a transcript"):
        state, seconds = _transcripts(self), session.options.session_close_transcript_timeout
        if call := call_of(session):
            seconds = min(seconds, call.deadline.left() * budgets.TRANSCRIPT_SHARE)
        latest = now() + seconds
        while state.is_expected and state.are_owed(model):
            await state.arrived.sleep_until(latest)
            state.is_expected &= now() < latest - 1e-3


def plan(patch: Patch) -> None:
    patch.uses(AgentActivity, "drain", "_pause_scheduling_task")
    patch.before(AgentActivity, "_on_input_speech_started", _note_start)
    patch.before(AgentActivity, "_on_input_speech_stopped", _note_stop)
    patch.before(AgentActivity, "_on_input_audio_transcription_completed", _note_words)
    patch.before(AgentActivity, "_on_error", _note_error)
    patch.wrap(AgentActivity, "_pause_scheduling_task", _stop_speaking)
