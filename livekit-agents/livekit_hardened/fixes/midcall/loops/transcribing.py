"""The two loops between the caller's audio and a transcript: the STT stream, and its reader."""

from __future__ import annotations

import asyncio
import functools
from typing import Any, TypeVar

from livekit import rtc
from livekit.agents import AgentSession, UserInputTranscribedEvent, stt
from livekit.agents.utils.aio import Chan
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition, _STTPipeline

from ....call.tasks import current_claim
from ....patching import Original, Patch, Slot
from ....seams import upstream_is_at_least
from .session_loop import (
    KEPT_SPEECH,
    SessionLoop,
    duration,
    is_listening,
    keep_latest,
    model_ends_turns,
    take_latest,
)
from .supervision import REOPEN, supervise

_Owner = TypeVar("_Owner")

_QUIET_SPELL = 60.0

_transcripts = Slot[int]("transcripts")
_closed = Slot[bool]("closed")
_pump = Slot["_Stream"]("stt_loop")


class _Transcribing(SessionLoop[_Owner]):
    healthy_spell = 10.0
    _transcripts_before: int | None = None

    def was_healthy(self, seconds: float) -> bool:
        # An error that only speech sets off comes once a turn, so a short spell proves nothing.
        before, self._transcripts_before = self._transcripts_before, _transcripts.get(self.session)
        spell = _QUIET_SPELL if self.error else self.healthy_spell
        return seconds >= spell or before != self._transcripts_before

    def is_needed_by(self, session: AgentSession[Any]) -> bool:
        return is_listening(session) and not model_ends_turns(session)


class _Stream(_Transcribing[_STTPipeline]):
    name, waits = "stt", REOPEN

    def __init__(self, owner: _STTPipeline, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(owner)
        self._stream: stt.RecognizeStream | None = None
        self._refused: rtc.AudioFrame | None = None
        self._dropped = self._reopening = False
        _pump.set(asyncio.current_task(), self)

    @functools.cached_property
    def session(self) -> AgentSession[Any] | None:
        # A pipeline passes from agent to agent, and only its task is tied to the session.
        claim = current_claim()
        return claim.call.session if claim else None

    def is_wanted(self) -> bool:
        is_over = _closed.get(self.owner) or self.owner.audio_ch.closed or self.is_closing()
        return self.session is not None and not is_over

    def ended_early(self) -> bool:
        """Only if the provider's stream did. A custom `stt_node` may end on purpose."""
        return self._dropped

    def clean_up(self) -> None:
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
        keep_latest(self.owner.audio_ch, KEPT_SPEECH)
        if (session := self.session) is None or (activity := session._activity) is None:
            return
        if upstream_is_at_least("1.6.6") and not self.is_needed_by(session):
            session._stt_error_counts = 0  # or our attempts would close a call that works on stock
        recognition = activity._audio_recognition
        if recognition and recognition._stt_pipeline is self.owner and recognition._stt:
            self.owner._stt_node = recognition._stt  # before 1.6.6, a handoff leaves the old one
        if session.user_state == "speaking" and activity.vad is None:
            self.owner.event_ch.send_nowait(stt.SpeechEvent(stt.SpeechEventType.END_OF_SPEECH))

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


def _count_transcript(
    self: AgentSession[Any], ev: UserInputTranscribedEvent, *_: Any, **__: Any
) -> None:
    if ev.is_final and ev.transcript:
        _transcripts.set(self, (_transcripts.get(self) or 0) + 1)


def _note_closed(self: _STTPipeline, *_: Any, **__: Any) -> None:
    _closed.set(self, True)


def _follow(self: stt.RecognizeStream, *_: Any, **__: Any) -> None:
    # A subclass may skip upstream's __init__, and then has no task.
    if (loop := _pump.get(asyncio.current_task())) and hasattr(self, "_task"):
        loop.follow(self)


def _push_frame(
    original: Original, self: stt.RecognizeStream, frame: rtc.AudioFrame, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(self, frame, *args, **kwargs)
    except Exception:
        # This ends the task that feeds the stream for the default node, and nobody awaits that.
        if (claim := current_claim()) and (loop := _pump.get(claim.serves)):
            loop.note_refusal(self, frame)
        raise


def plan(patch: Patch) -> None:
    patch.require(_STTPipeline, "_stt_node", "_audio_ch", "audio_ch", "event_ch")
    patch.require(AudioRecognition, "_session", "_stt", "_stt_pipeline", "_stt_consumer_atask")
    patch.require(AgentActivity, "_audio_recognition", "vad")
    patch.require(stt.RecognizeStream, "_task", "_input_ch", "_needed_sr", "start_time_offset")
    if upstream_is_at_least("1.6.6"):
        patch.require(AgentSession, "_stt_error_counts")
    supervise(patch, _STTPipeline, "_stt_pump", _Stream)
    supervise(patch, AudioRecognition, "_stt_consumer", _Reader)
    patch.before(_STTPipeline, "aclose", _note_closed)
    patch.before(AgentSession, "_user_input_transcribed", _count_transcript)
    patch.before(stt.RecognizeStream, "__aiter__", _follow)
    patch.wrap(stt.RecognizeStream, "push_frame", _push_frame)
