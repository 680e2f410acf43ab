"""A caller's microphone and speaker."""

from __future__ import annotations

import asyncio
import re
import time
from array import array

from livekit import rtc
from livekit.agents.voice import io

from .script import Faults

FRAME_SECONDS = 0.1
_WORDS = re.compile(rb"<words>(.*?)</words>", re.DOTALL)


def tone(sample_rate: int = 24000, num_channels: int = 1, *, level: int = 1000) -> rtc.AudioFrame:
    """A constant level, negated on every second channel so that mixing them shows."""
    samples = int(sample_rate * FRAME_SECONDS)
    data = array("h", [level * (-1) ** n for n in range(num_channels)]).tobytes() * samples
    return rtc.AudioFrame(data, sample_rate, num_channels, samples)


def speech(words: str) -> rtc.AudioFrame:
    """A frame whose samples spell `words`, so that they survive copying and merging."""
    data = f"<words>{words}</words>".encode().ljust(len(tone().data) * 2)
    data += b" " * (len(data) % 2)
    return rtc.AudioFrame(data, 24000, 1, len(data) // 2)


def words_in(frame: rtc.AudioFrame) -> str:
    return b" ".join(_WORDS.findall(frame.data.tobytes())).decode()


class AudioInput(io.AudioInput):
    """Points: `frame`, and `detach`, which cannot wait."""

    def __init__(self, faults: Faults, *, name: str = "audio_input") -> None:
        super().__init__(label=name)
        self._faults = faults
        self._frames: asyncio.Queue[rtc.AudioFrame] = asyncio.Queue(maxsize=1000)

    def say(self, words: str) -> None:
        """The caller says `words` and falls silent. Up to 500 utterances can be queued."""
        self._frames.put_nowait(speech(words))
        self._frames.put_nowait(tone(level=0))

    async def __anext__(self) -> rtc.AudioFrame:
        frame = await self._frames.get()
        await self._faults.at(f"{self.label}.frame")
        return frame

    def on_attached(self) -> None:
        self._faults.opened[self.label] += 1

    def on_detached(self) -> None:
        self._faults.passes(f"{self.label}.detach")
        self._faults.closed[self.label] += 1


class AudioOutput(io.AudioOutput):
    """Plays at the pace of the event loop's clock.

    Points: `frame`; and `playout` (the report that a segment has ended) and `detach`, which cannot
    wait.
    """

    def __init__(self, faults: Faults, *, name: str = "audio_output") -> None:
        super().__init__(label=name, capabilities=io.AudioOutputCapabilities(pause=False))
        self.played = 0.0
        """Seconds of audio that the caller has heard, counted as each segment ends."""
        self._faults = faults
        self._captured = self._ends_at = 0.0
        self._ending: asyncio.TimerHandle | None = None

    async def capture_frame(self, frame: rtc.AudioFrame) -> None:
        await self._faults.at(f"{self.label}.frame")
        await super().capture_frame(frame)
        if not self._captured:
            self.on_playback_started(created_at=time.time())
        self._captured += frame.duration
        self._ends_at = max(self._ends_at, asyncio.get_running_loop().time()) + frame.duration

    def flush(self) -> None:
        super().flush()
        if self._captured and self._ending is None:
            self._ending = asyncio.get_running_loop().call_at(self._ends_at, self._end, False)

    def clear_buffer(self) -> None:
        if self._captured:
            super().flush()
            self._end(True)

    def on_attached(self) -> None:
        self._faults.opened[self.label] += 1

    def on_detached(self) -> None:
        self._faults.passes(f"{self.label}.detach")
        self._faults.closed[self.label] += 1

    def _end(self, interrupted: bool) -> None:
        if self._ending is not None:
            self._ending.cancel()
        heard = self._captured - max(0.0, self._ends_at - asyncio.get_running_loop().time())
        self._captured, self._ends_at, self._ending = 0.0, 0.0, None
        self.played += heard
        if self._faults.passes(f"{self.label}.playout"):
            self.on_playback_finished(playback_position=heard, interrupted=interrupted)
