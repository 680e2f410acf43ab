"""The two loops between the caller's audio and a transcript: the STT stream, and its reader."""

from __future__ import annotations

import asyncio
import functools
import sys
from contextvars import ContextVar
from typing import Any, TypeVar

from livekit import rtc
from livekit.agents import Agent, AgentSession, stt
from livekit.agents.utils.aio import Chan
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition, _STTPipeline

from ...patching import Original, Patch, Slot, upstream_is_at_least
from ...session.call import current_claim
from .session_loop import (
    KEPT_SPEECH,
    SessionLoop,
    duration,
    heard_by,
    holds_sound,
    is_listening,
    keep_latest,
    model_ends_turns,
    take_latest,
    wait_for_sound,
)
from .supervision import REOPEN, note_closed, supervise

_Owner = TypeVar("_Owner")

_QUIET_SPELL = 60.0

_pump = Slot["_Stream"]("stt_loop")
_started_by = ContextVar["_Stream | None"]("stt_loop", default=None)
"""Unlike `_pump`, it reaches the tasks that an adapter or a plugin starts for its stream."""


class _Transcribing(SessionLoop[_Owner]):
    healthy_spell = 10.0
    _transcripts_before = 0

    def was_healthy(self, seconds: float) -> bool:
        # An error that only speech sets off comes once a turn, so a short spell proves nothing.
        before = self._transcripts_before
        self._transcripts_before = heard_by(self.session).transcripts if self.session else 0
        spell = _QUIET_SPELL if self.error else self.healthy_spell
        return seconds >= spell or before != self._transcripts_before

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        activity = session._activity
        if activity and activity._rt_session and activity._turn_detection == "manual":
            return False  # the model hears the audio, and the application ends the turns
        return is_listening(session) and not model_ends_turns(session)


class _Stream(_Transcribing[_STTPipeline]):
    name, waits = "stt", REOPEN

    def __init__(self, owner: _STTPipeline) -> None:
        super().__init__(owner)
        self._stream: stt.RecognizeStream | None = None
        self._refused: rtc.AudioFrame | None = None
        self._dropped = self._reopening = False
        self._scene: tuple[object, ...] = ()
        self._scene_is_of = -1.0
        self.is_restarted = False
        """On stock it would be gone, so its errors are for us to count and to retry."""
        _pump.set(asyncio.current_task(), self)
        _started_by.set(self)

    @functools.cached_property
    def session(self) -> AgentSession[Any] | None:
        # A pipeline passes from agent to agent, and only its task is tied to the session.
        claim = current_claim()
        return claim.call.session if claim else None

    def is_wanted(self) -> bool:
        is_over = self.owner.audio_ch.closed or self.is_closing()
        return super().is_wanted() and self.session is not None and not is_over

    def ended_early(self) -> bool:
        """Only if the provider's stream did. A custom `stt_node` may end on purpose."""
        return self._dropped

    def is_repeatable(self) -> bool:
        """A custom `stt_node` may be a gate, so only if the provider's stream has failed."""
        if self._has_default_node():
            return True
        if self.error is None or self._stream is None:
            return self.error is None
        task = self._stream._task
        return task.done() and not task.cancelled() and task.exception() is self.error

    def _has_default_node(self) -> bool:
        return getattr(self.owner._stt_node, "__func__", None) is Agent.stt_node

    def _call_has_moved_on(self) -> bool:
        """Since the last time that this was asked: to another agent, or by something said."""
        session = self.session
        assert session is not None
        scene = session._activity, session.current_speech, len(session.history.items)
        before, self._scene = self._scene, scene
        return scene != before

    def clean_up(self) -> None:
        if self._scene_is_of != self.failing_since:  # the first failure in a row
            self._scene_is_of = self.failing_since
            self._call_has_moved_on()
        # A task of the failed node may still be reading, and would take every other frame.
        old, self.owner._audio_ch = self.owner._audio_ch, Chan()
        refused, self._refused = [self._refused] if self._refused else [], None
        for item in (*refused, *take_latest(old, KEPT_SPEECH)):
            self.owner._audio_ch.send_nowait(item)
        old.close()

    async def prepare(self) -> None:
        if self._stream is not None and not self._stream._input_ch.closed:
            self._stream._task.cancel()  # the node failed without closing it
        self._dropped, self._reopening = False, True
        self.is_restarted = True
        if upstream_is_at_least("1.6.6"):
            self.owner._is_closing = self._refuse_retry
        session = self.session
        assert session is not None
        activity = session._activity
        if session.user_state == "speaking" and activity and activity.vad is None:
            self.owner.event_ch.send_nowait(stt.SpeechEvent(stt.SpeechEventType.END_OF_SPEECH))
        if self._call_has_moved_on() or not self._has_default_node():
            # Old words could answer a newer question, or get past a mask that is off by now.
            self._stream = None
            keep_latest(self.owner.audio_ch, 0)
        failed_with_words = self.error and self._stream and holds_sound(self._stream._input_ch)
        if not (failed_with_words or holds_sound(self.owner.audio_ch)):
            self._stream = None  # what it has not read will be stale
            await wait_for_sound(self.owner.audio_ch)
        keep_latest(self.owner.audio_ch, KEPT_SPEECH)
        recognition = session._activity._audio_recognition if session._activity else None
        if recognition and recognition._stt_pipeline is self.owner and recognition._stt:
            self.owner._stt_node = recognition._stt  # before 1.6.6, a handoff leaves the old one

    def _refuse_retry(self) -> bool:
        """Upstream asks as it handles an `APIError`, which it would retry twice a second."""
        if not self.is_closing() and (error := sys.exc_info()[1]) is not None:
            raise error
        return self.is_closing()

    def follow(self, stream: stt.RecognizeStream) -> None:
        """The node has begun to read this stream."""
        if stream is self._stream:
            return
        previous, self._stream, self._dropped = self._stream, stream, False
        self._refused = None
        stream._task.add_done_callback(lambda _: self._note_end(stream))
        reopening, self._reopening = self._reopening, False
        if reopening and previous is not None and not stream._input_ch.closed:
            self._pass_on_audio(previous, stream)

    def note_refusal(self, stream: stt.RecognizeStream, frame: rtc.AudioFrame) -> None:
        """Nothing will feed the stream again, so end it. If it had ended, the frame is sound."""
        if stream is self._stream and not stream._task.cancel():
            self._refused = frame

    def _note_end(self, stream: stt.RecognizeStream) -> None:
        if stream is self._stream and not (self._reopening or stream._input_ch.closed):
            self._dropped = True

    def _pass_on_audio(self, old: stt.RecognizeStream, new: stt.RecognizeStream) -> None:
        """A stream that never connected has taken the caller's words, and not read them."""
        queued = keep_latest(self.owner.audio_ch, KEPT_SPEECH)
        pushed = take_latest(new._input_ch, KEPT_SPEECH)  # a custom node may have begun
        newer = queued + duration(pushed)
        # What a stream holds has been resampled for it, so it cannot go through `push_frame`.
        alike = type(old) is type(new) and old._needed_sr == new._needed_sr
        unread = take_latest(old._input_ch, KEPT_SPEECH - newer if alike else 0)
        for item in (*unread, *pushed):
            new._input_ch.send_nowait(item)
        if not upstream_is_at_least("1.9.0"):  # which allows for queued audio itself
            new.start_time_offset = max(0.0, new.start_time_offset - duration(unread) - newer)


class _Reader(_Transcribing[AudioRecognition]):
    name = "stt_events"

    @property
    def session(self) -> AgentSession[Any]:
        return self.owner._session

    def is_wanted(self) -> bool:
        # Also during a close, which waits for the caller's last words.
        is_current = self.owner._stt_consumer_atask is asyncio.current_task()
        return is_current and self.owner._stt_pipeline is not None


def _count_transcript(self: AgentActivity, ev: stt.SpeechEvent, *_: Any, **__: Any) -> None:
    """Not the session's event, which a realtime model's own transcripts set off too."""
    if ev.alternatives and ev.alternatives[0].text:
        heard_by(self._session).transcripts += 1


def _note_retry(self: AgentActivity, error: object, *_: Any, **__: Any) -> None:
    """Or our attempts would close the session, and set off the application's recovery again."""
    loop = _started_by.get()
    if isinstance(error, stt.STTError) and loop and loop.is_restarted and loop.is_wanted():
        error.recoverable = True


def _follow(self: stt.RecognizeStream, *_: Any, **__: Any) -> None:
    # A subclass may skip upstream's __init__, and then has no task.
    if (loop := _pump.get(asyncio.current_task())) and hasattr(self, "_task"):
        loop.follow(self)


def _noting_refusals(original: Original) -> Original:
    def push_frame(self: stt.RecognizeStream, frame: rtc.AudioFrame, *args: Any, **kw: Any) -> Any:
        try:
            return original(self, frame, *args, **kw)
        except Exception:
            # This ends the task that feeds the stream for the default node, and nobody awaits that.
            if (claim := current_claim()) and (loop := _pump.get(claim.serves)):
                loop.note_refusal(self, frame)
            raise

    return push_frame


def plan(patch: Patch) -> None:
    supervise(patch, _STTPipeline, "_stt_pump", _Stream)
    supervise(patch, AudioRecognition, "_stt_consumer", _Reader)
    patch.before(_STTPipeline, "aclose", note_closed)
    patch.before(AgentActivity, "on_final_transcript", _count_transcript)
    patch.before(AgentActivity, "_on_error", _note_retry)
    patch.before(stt.RecognizeStream, "__aiter__", _follow)
    patch.decorate(stt.RecognizeStream, "push_frame", _noting_refusals)
