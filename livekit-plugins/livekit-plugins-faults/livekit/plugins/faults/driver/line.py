"""One session's audio: what is said to it, and what is heard of it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from livekit import rtc
from livekit.agents import AgentSession, CloseEvent, UserInputTranscribedEvent
from livekit.agents.voice import io

from ..audio import FRAME_SECONDS, AudioInput, AudioOutput, tone, words_in
from ..script import Faults

UTTERANCE_SECONDS = 0.3


class Microphone(AudioInput):
    def begin(self) -> None:
        """A voice, with no words yet."""
        self._frames.put_nowait(tone())


class Captions(io.TextOutput):
    """The text of the reply that is playing."""

    def __init__(self) -> None:
        super().__init__(label="captions", next_in_chain=None)
        self.text, self._complete = "", False

    async def capture_text(self, text: str) -> None:
        self.text, self._complete = text if self._complete else self.text + text, False

    def flush(self) -> None:
        self._complete = True


class Speaker(AudioOutput):
    def __init__(self, faults: Faults, name: str, on_heard: Callable[[str], None]) -> None:
        super().__init__(faults, name=name)
        self.captions = Captions()
        self.longest_silence: float | None = None
        """Before any sound since `time_silence()`. None while there has been no sound."""
        self._on_heard = on_heard
        self._silent_from = 0.0
        self._segment = bytearray()
        self._last_heard = ""

    @property
    def playing(self) -> bool:
        return self._ends_at > _now()

    @property
    def silent_for(self) -> float:
        return max(0.0, _now() - self._silent_from)

    def time_silence(self) -> None:
        self.longest_silence, self._silent_from = None, _now()

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await super().capture_frame(frame)
        self.longest_silence = max(self.longest_silence or 0.0, self.silent_for)
        self._silent_from = self._ends_at
        self._segment += frame.data.tobytes()

    def heard_so_far(self) -> str:
        """Of the reply that is playing. A word counts once it has begun."""
        if not self._segment:
            return ""
        seconds = self._captured - max(0.0, self._ends_at - _now())
        # Audio that was recorded, resampled or processed spells nothing.
        spelt = words_in(rtc.AudioFrame(self._segment, 24000, 1, len(self._segment) // 2))
        words = (spelt or self.captions.text).split()
        return " ".join(words[: max(1, math.ceil(seconds / FRAME_SECONDS - 0.01))])

    def on_playback_finished(self, *, interrupted: bool, **details: Any) -> None:
        # As a room does, so that the history holds only what was heard.
        details["synchronized_transcript"] = self._last_heard if interrupted else None
        super().on_playback_finished(interrupted=interrupted, **details)

    def _end(self, interrupted: bool) -> None:
        self._last_heard = self.heard_so_far()
        self._segment = bytearray()
        self._silent_from = min(self._silent_from, _now())
        self._on_heard(self._last_heard)
        super()._end(interrupted)


class Line:
    def __init__(
        self,
        session: AgentSession[Any],
        faults: Faults,
        suffix: str,
        listeners: Callable[[], list[str]],
        heard: dict[str, list[str]],
    ) -> None:
        self.session, self.listeners = session, listeners
        self.close_event: CloseEvent | None = None
        self.microphone = Microphone(faults, name=f"audio_input{suffix}")
        self.speaker = Speaker(faults, f"audio_output{suffix}", self._deliver)
        self._heard = heard
        self.transcribed: list[str] = []
        session.on("close", self._on_close)
        session.on("user_input_transcribed", self._on_transcript)

    def attach(self, *, audio_input: bool = True, audio_output: bool = True) -> None:
        if audio_input:
            self.session.input.audio = self.microphone
        if audio_output:
            self.session.output.audio = self.speaker
        if self.session.output.transcription is None:
            self.session.output.transcription = self.speaker.captions

    @property
    def busy(self) -> bool:
        session = self.session
        return self.close_event is None and (
            session.agent_state == "initializing"
            or session.current_speech is not None
            or session._activity_lock.locked()
            or session._closing
            or self.speaker.playing
        )

    def note_leaving(self, identity: str) -> None:
        if identity in self.listeners() and (words := self.speaker.heard_so_far()):
            self._heard.setdefault(identity, []).append(words)

    def _deliver(self, words: str) -> None:
        for identity in self.listeners() if words else ():
            self._heard.setdefault(identity, []).append(words)

    def _on_transcript(self, event: UserInputTranscribedEvent) -> None:
        if event.is_final:
            self.transcribed.append(event.transcript)

    def _on_close(self, event: CloseEvent) -> None:
        self.close_event = event


def _now() -> float:
    return asyncio.get_running_loop().time()
