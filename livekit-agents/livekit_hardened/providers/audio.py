"""Passing a TTS's audio on through an adapter's emitter."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from livekit import rtc
from livekit.agents import tts, utils
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT

Audio = AsyncGenerator[tts.SynthesizedAudio, None]


async def start_over(emitter: tts.AudioEmitter) -> None:
    """A new request id tells the consumer that the audio begins again."""
    await catch_up(emitter)
    emitter._request_id = utils.shortuuid()


async def catch_up(emitter: tts.AudioEmitter) -> None:
    emitter.flush()
    while not (emitter._write_ch.empty() or emitter._main_atask.done()):
        await asyncio.sleep(0)


async def resampled(audio: Audio, sample_rate: int) -> Audio:
    resampler: rtc.AudioResampler | None = None
    last: tts.SynthesizedAudio | None = None
    words: list[Any] = []

    def events(frames: list[rtc.AudioFrame]) -> list[tts.SynthesizedAudio]:
        if frames:
            frames[0].userdata[USERDATA_TIMED_TRANSCRIPT] = words.copy()
            words.clear()
        return [dataclasses.replace(last, frame=frame) for frame in frames] if last else []

    try:
        async for event in audio:
            frame = event.frame
            if resampler is None or last is None or last.request_id != event.request_id:
                for rest in events(resampler.flush() if resampler else []):
                    yield rest
                resampler = rtc.AudioResampler(
                    frame.sample_rate, sample_rate, num_channels=frame.num_channels
                )
            last = event
            words.extend(frame.userdata.get(USERDATA_TIMED_TRANSCRIPT) or ())
            for out in events(
                resampler.push(frame) + (resampler.flush() if event.is_final else [])
            ):
                yield out
            if event.is_final:
                resampler = None
        for rest in events(resampler.flush() if resampler else []):
            yield rest
    finally:
        await audio.aclose()
