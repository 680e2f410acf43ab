"""One session's audio: what is said to it, and what is heard of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from livekit.agents import (
    AgentSession,
    CloseEvent,
    CloseReason,
    ConversationItemAddedEvent,
    ErrorEvent,
    UserInputTranscribedEvent,
    stt,
)
from livekit.agents.voice import agent_activity

from ..audio import AudioInput, tone
from ..script import Faults
from .ear import Ear, now
from .speaker import Speaker

UTTERANCE_SECONDS = 0.3


class Microphone(AudioInput):
    _is_speaking = False

    def begin(self) -> None:
        """A voice, with no words yet."""
        self._is_speaking = True
        self._frames.put_nowait(tone())

    def say(self, words: str) -> None:
        self._is_speaking = False
        super().say(words)

    def tick(self) -> None:
        """One more frame of the same. A real line sends them all the time."""
        self._frames.put_nowait(tone() if self._is_speaking else tone(level=0))


class Line:
    def __init__(
        self,
        session: AgentSession[Any],
        faults: Faults,
        suffix: str,
        listeners: Callable[[], list[str]],
        ears: Mapping[str, Ear],
    ) -> None:
        self.session, self.listeners, self._ears = session, listeners, ears
        self.close_event: CloseEvent | None = None
        self.microphone = Microphone(faults, name=f"audio_input{suffix}")
        self.speaker = Speaker(
            faults, f"audio_output{suffix}", lambda: [ears[who] for who in listeners()]
        )
        self.transcribed: list[str] = []
        self._has_speaker = False
        self.failed_at = -math.inf
        """When a provider last gave up on a reply."""
        self._failed_step: object = None
        self.replied_at = self.reply_began = -math.inf
        """When a speech that had been heard last entered the history, and when it began to play."""
        self.error_at = -math.inf
        """When any provider last gave up."""
        session.on("close", self._on_close)
        session.on("error", self._on_error)
        session.on("conversation_item_added", self._on_item)
        session.on("user_input_transcribed", self._on_transcript)

    def attach(self, *, audio_input: bool = True, audio_output: bool = True) -> None:
        if audio_input:
            self.session.input.audio = self.microphone
        if audio_output:
            self.session.output.audio = self.speaker
        self._has_speaker = audio_output
        if self.session.output.transcription is None:
            self.session.output.transcription = self.speaker.captions

    @property
    def is_muted(self) -> bool:
        """The application has chosen to play nothing, as it does to put a caller on hold."""
        return not (self._has_speaker and self.session.output.audio_enabled)

    @property
    def closed_on_error(self) -> bool:
        return self.close_event is not None and self.close_event.reason == CloseReason.ERROR

    @property
    def busy(self) -> bool:
        session = self.session
        if self.speaker.playing:
            return True
        return self.close_event is None and (
            session.agent_state == "initializing"
            or session.current_speech is not None
            or session._activity_lock.locked()
            or session._closing
        )

    def note_leaving(self, identity: str) -> None:
        if identity in self.listeners() and (words := self.speaker.heard_so_far()):
            self._ears[identity].heard.append(words)
            self._ears[identity].cut_off()

    def note_failure(self) -> None:
        self.failed_at, self._failed_step = now(), _running_step()

    def _on_error(self, event: ErrorEvent) -> None:
        if not getattr(event.error, "recoverable", True):
            self.error_at = now()
            if not isinstance(event.error, stt.STTError):
                self.note_failure()

    def _on_item(self, event: ConversationItemAddedEvent) -> None:
        is_reply = event.item.type == "message" and event.item.role == "assistant"
        was_heard = is_reply and self.speaker.take_played_speech()  # it may be added with no audio
        if was_heard and _running_step() != self._failed_step:  # and is not what broke off
            self.replied_at, self.reply_began = now(), self.speaker.speech_began

    def _on_transcript(self, event: UserInputTranscribedEvent) -> None:
        if event.is_final:
            self.transcribed.append(event.transcript)

    def _on_close(self, event: CloseEvent) -> None:
        self.close_event = event


def _running_step() -> object:
    """Outside a speech, it equals no other."""
    speech = agent_activity._SpeechHandleContextVar.get(None)
    return (speech.id, speech.num_steps) if speech else object()
