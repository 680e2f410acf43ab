"""A session's audio output, which tells from the audio what was heard."""

from __future__ import annotations

import asyncio
import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from livekit import rtc
from livekit.agents.voice import SpeechHandle, generation, io
from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ..audio import _WORDS, FRAME_SECONDS, AudioOutput
from ..script import Faults
from .ear import Ear, now

UNKNOWN_AUDIO = "[audio]"


class Captions(io.TextOutput):
    """The text of the latest speech."""

    def __init__(self) -> None:
        super().__init__(label="captions", next_in_chain=None)
        self._text, self._complete = "", False
        self._speech: SpeechHandle | None = None

    def of(self, speech: SpeechHandle | None) -> str:
        return self._text if speech is not None and speech is self._speech else ""

    async def capture_text(self, text: str) -> None:
        self._text = text if self._complete else self._text + text
        self._complete, self._speech = False, _SpeechHandleContextVar.get(None)

    def flush(self) -> None:
        self._complete = True


@dataclass
class _Clip:
    """Audio from one source: a speech, or code that writes straight to the output."""

    speech: SpeechHandle | None
    data: bytearray = field(default_factory=bytearray)
    seconds: float = 0.0

    def words(self, played: float, caption: str) -> list[str]:
        """A word counts once it has begun."""
        played = max(0.0, played - 0.001)
        if spelt := list(_WORDS.finditer(self.data)):
            reached = len(self.data) * played / self.seconds
            return [word[1].decode(errors="replace") for word in spelt if word.start() <= reached]
        # Audio that was recorded, resampled or processed spells nothing.
        words = caption.split() or [UNKNOWN_AUDIO]
        is_whole = played >= self.seconds - 0.002 and not (self.speech and self.speech.interrupted)
        return words if is_whole else words[: math.floor(played / FRAME_SECONDS) + 1]


class Speaker(AudioOutput):
    def __init__(self, faults: Faults, name: str, ears: Callable[[], list[Ear]]) -> None:
        super().__init__(faults, name=name)
        self.captions = Captions()
        self.speech_began = -math.inf
        """When the audio of the latest speech began to play."""
        self.subscribed: asyncio.Future[None] | None = None
        """As in a room, nothing is played before this is done."""
        self._ears = ears
        self._speech: SpeechHandle | None = None
        self._clips: list[_Clip] = []
        self._last_heard = ""

    @property
    def playing(self) -> bool:
        return self._ends_at > now()

    def take_played_speech(self) -> bool:
        """Whether the current speech has made a sound since this was last asked."""
        speech, self._speech = self._speech, None
        return speech is not None and speech is _SpeechHandleContextVar.get(None)

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        speech = _speech_being_forwarded()
        if self.subscribed is not None:
            await asyncio.shield(self.subscribed)
        await super().capture_frame(frame)
        if not frame.duration:
            return
        began = max(self._ends_at - frame.duration, now())
        if not self._clips or self._clips[-1].speech is not speech:
            self._clips.append(_Clip(speech))
            if speech is not None:
                self._speech, self.speech_began = speech, began
        self._clips[-1].data += frame.data.tobytes()
        self._clips[-1].seconds += frame.duration
        for ear in self._ears():
            ear.hear(began, self._ends_at)

    def heard_so_far(self) -> str:
        """Of the segment that is playing."""
        words: list[str] = []
        played = self._captured - max(0.0, self._ends_at - now())
        for clip in self._clips:
            if words and played <= 0:
                break
            words += clip.words(played, self.captions.of(clip.speech))
            played -= clip.seconds
        return " ".join(words)

    def on_playback_finished(self, *, interrupted: bool, **details: Any) -> None:
        # As a room does, so that the history holds only what was heard.
        details["synchronized_transcript"] = self._last_heard if interrupted else None
        super().on_playback_finished(interrupted=interrupted, **details)

    def _end(self, interrupted: bool) -> None:
        self._last_heard = self.heard_so_far()
        self._clips = []
        for ear in self._ears() if self._last_heard else ():
            ear.heard.append(self._last_heard)
            if interrupted:
                ear.cut_off()
        super()._end(interrupted)


def _speech_being_forwarded() -> SpeechHandle | None:
    """Any task that a speech starts has it in its context, so the stack has to tell."""
    stack = traceback.walk_stack(sys._getframe(1))
    is_upstreams = any(frame.f_globals is vars(generation) for frame, _ in stack)
    return _SpeechHandleContextVar.get(None) if is_upstreams else None
