"""The audio of a plan's phrases, made ahead because the TTS may be what fails."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from livekit import rtc
from livekit.agents import APIConnectOptions, stt, tts
from livekit.agents.utils.audio import audio_frames_from_file, silence_frame_like

from ...aio.waiting import Task
from ...patching.objects import intercepting
from ...runtime.logs import logger
from ...session.call import Call
from ...session.outage_plan import OutagePlan, Phrase
from ...session.ownership import spawn_for
from ...session.tasks import Role
from .bounded import within

Name = Literal["apology", "hold"]

MAKING_TAKES = 15.0
MOST_FAILURES = 3
"""After these, a phrase is tried again only when it is needed."""
LONGEST_PHRASE = 30.0
"""Seconds. A longer one is cut."""
_SAMPLE_RATE = 24000  # a room's, by default
_ONCE = APIConnectOptions(max_retry=0)
_TEST_LASTS, _PAUSE, _TRANSCRIPT_TAKES = 3.0, 1.0, 3.0


class Phrases:
    """In the present agent's voice, or in the last one's until that is ready."""

    def __init__(self, call: Call, plan: OutagePlan) -> None:
        self.plan = plan
        self.audio: dict[Name, Sequence[rtc.AudioFrame]] = {}
        self.task: Task | None = None
        self._call = call
        self._phrases: dict[Name, Phrase | None] = {"apology": plan.apology, "hold": plan.hold}
        self._missing = [name for name, phrase in self._phrases.items() if phrase is not None]
        self._voice: tts.TTS[Any] | None = None
        self._failures = 0

    def prepare(self, *, again: bool = False, is_needed: bool = False) -> None:
        """If the voice is new; or, after a failure, `again` or because a phrase `is_needed`."""
        if (activity := self._call.session._activity) is None:
            return
        if activity.tts is not None and activity.tts is not self._voice:
            self.cancel()
            self._voice, self._failures, self.task = activity.tts, 0, None
            self._missing = [
                name
                for name, phrase in self._phrases.items()
                if name in self._missing or isinstance(phrase, str)
            ]
        may_repeat = is_needed or (again and self._failures < MOST_FAILURES)
        if self._missing and (self.task is None or (self.task.done() and may_repeat)):
            self.task = spawn_for(
                (self._call, Role.PROBE, "the outage plan's phrases"), self._make()
            )

    def with_words(self) -> Sequence[rtc.AudioFrame] | None:
        """A recorded `hold` may be music."""
        hold = self.audio.get("hold") if isinstance(self.plan.hold, str) else None
        return self.audio.get("apology", hold)

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    async def _make(self) -> None:
        for name in list(self._missing):
            phrase = self._phrases[name]
            if isinstance(phrase, str) and self._voice is None:
                logger.error(
                    "the outage plan's %s is text, and the agent has no TTS to say it: give it as "
                    "an audio file, or give the session a TTS",
                    name,
                )
                self._failures = MOST_FAILURES
                continue
            try:
                self.audio[name] = await within(MAKING_TAKES, self._audio_of(phrase))
                self._missing.remove(name)
            except Exception as error:
                logger.warning("the outage plan's %s is not ready (%s)", name, type(error).__name__)
                self._failures += 1

    async def _audio_of(self, phrase: Phrase | None) -> Sequence[rtc.AudioFrame]:
        if isinstance(phrase, str) and self._voice:
            frames = await _synthesise(self._voice, phrase)
        elif isinstance(phrase, os.PathLike):
            frames = [f async for f in audio_frames_from_file(os.fspath(phrase), _SAMPLE_RATE)]
        else:
            frames = [frame for frame in phrase or () if isinstance(frame, rtc.AudioFrame)]
        if not frames:
            raise EOFError
        return _first(LONGEST_PHRASE, frames)


def _first(seconds: float, frames: Sequence[rtc.AudioFrame]) -> Sequence[rtc.AudioFrame]:
    ends = itertools.accumulate(frame.duration for frame in frames)
    return frames[: 1 + sum(end < seconds for end in ends)]


async def _synthesise(voice: tts.TTS[Any], text: str) -> list[rtc.AudioFrame]:
    with _quietly(voice):
        stream: tts.ChunkedStream | tts.SynthesizeStream
        if voice.capabilities.streaming:  # as replies do; some cannot do it otherwise
            stream = voice.stream(conn_options=_ONCE)
            stream.push_text(text)
            stream.end_input()
        else:
            stream = voice.synthesize(text, conn_options=_ONCE)
        async with stream:
            return [audio.frame async for audio in stream]


async def is_heard_by(ear: stt.STT[Any], phrase: Sequence[rtc.AudioFrame]) -> bool:
    """Whether the STT finds words in audio that is known to have some."""

    def has_words(event: stt.SpeechEvent) -> bool:
        return any(alternative.text.strip() for alternative in event.alternatives)

    async def transcribe() -> bool:
        with _quietly(ear):
            if not ear.capabilities.streaming:
                return has_words(await ear.recognize(list(phrase), conn_options=_ONCE))
            async with ear.stream(conn_options=_ONCE) as stream:
                for frame in frames:
                    stream.push_frame(frame)
                    await asyncio.sleep(frame.duration)  # some refuse audio that comes too fast
                stream.flush()
                async for event in stream:
                    if has_words(event):
                        return True
        return False

    phrase = _first(_TEST_LASTS, phrase)
    longest = max(phrase, key=lambda frame: frame.duration)
    frames = [*phrase, *[silence_frame_like(longest)] * math.ceil(_PAUSE / longest.duration)]
    try:
        return await within(sum(f.duration for f in frames) + _TRANSCRIPT_TAKES, transcribe())
    except TimeoutError:
        return False


@contextlib.contextmanager
def _quietly(provider: object) -> Iterator[None]:
    """An error of our own request is not the session's, and must not count towards its close."""

    def drop_errors(emit: functools.partial[object], _: object) -> object:
        return None if emit.args[:1] == ("error",) else emit()

    with intercepting([provider], "emit", drop_errors):
        yield
