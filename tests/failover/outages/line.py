"""The two ends of the caller's line, and a VAD that treats it as a real one does."""

import asyncio
import collections
import time
from array import array

from livekit import rtc
from livekit.agents import vad
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import FRAME_SECONDS, tone
from livekit.plugins.faults.vad import VADStream

from support import now

RATE = 24000
WORD_FRAMES = 3
_SOUND, _SILENCE = tone(), tone(level=0)
_LONG_SILENCE = rtc.AudioFrame.create(RATE, 1, RATE // 2)


def is_sound(frame):
    return frame.data[0] != 0


def sound_of(level):
    samples = round(RATE * FRAME_SECONDS)
    return rtc.AudioFrame((array("h", [level]) * samples).tobytes(), RATE, 1, samples)


class Microphone(fakes.AudioInput):
    """Always sending. A pause is sent in long frames, which makes a call cheaper to run."""

    def __init__(self, faults):
        super().__init__(faults)
        self._queued, self._sent_until = collections.deque(), now()

    async def speak(self, words):
        for word in words:
            self._queued += [fakes.speech(word), *[_SOUND] * (WORD_FRAMES - 1)]
        self._queued += [_SOUND] * 2
        ends = self._sent_until + len(self._queued) * FRAME_SECONDS
        self._queued += [_SILENCE] * 6
        await asyncio.sleep(ends - now())

    async def __anext__(self):
        frame = self._queued.popleft() if self._queued else _LONG_SILENCE
        self._sent_until += frame.duration
        await asyncio.sleep(self._sent_until - now())
        return frame


class Speaker(fakes.AudioOutput):
    """Each word is a level of its own, so the speaker knows which were played, and when."""

    def __init__(self, faults):
        super().__init__(faults)
        self._words, self._level, self._samples = [], 0, 0

    @property
    def heard(self):
        return [(at, level) for at, level in self._words if at <= now()]

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        step = RATE // 100
        for n, level in enumerate(frame.data[::step]):
            if level != self._level or self._samples >= RATE * FRAME_SECONDS:
                self._level, self._samples = level, 0
                if level:
                    self._words.append((self._ends_at - frame.duration + n / 100, level))
            self._samples += min(step, frame.samples_per_channel - n * step)

    def clear_buffer(self):
        self._words, self._level = self.heard, 0
        super().clear_buffer()


class VAD(fakes.VAD):
    """Reports speech as it goes on, so that it interrupts, and its end after a pause."""

    def stream(self):
        return _VADStream(self)


class _VADStream(VADStream):
    async def _main_task(self):
        frames, spoken, quiet = [], 0.0, 0.0

        def send(kind, frames):
            event = vad.VADEvent(kind, 0, time.time(), spoken, quiet, frames)
            event.speaking = kind != vad.VADEventType.END_OF_SPEECH
            event.raw_accumulated_speech = 0.0 if quiet else spoken
            event.raw_accumulated_silence = quiet
            self._event_ch.send_nowait(event)

        async for frame in self._input_ch:
            if not isinstance(frame, rtc.AudioFrame) or not (frames or is_sound(frame)):
                continue
            frames.append(frame)
            if is_sound(frame):
                spoken, quiet = spoken + frame.duration, 0.0
            else:
                quiet += frame.duration
            if len(frames) == 1:
                send(vad.VADEventType.START_OF_SPEECH, list(frames))
            send(vad.VADEventType.INFERENCE_DONE, [frame])
            if quiet > 0.45:
                send(vad.VADEventType.END_OF_SPEECH, frames)
                frames, spoken, quiet = [], 0.0, 0.0
