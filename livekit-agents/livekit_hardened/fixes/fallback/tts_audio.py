"""Defect: the TTS adapter does not replay a flush to the next provider, joins the takes of a
retried request under one id, and resamples stereo as if it were mono.

Guarantee: the next provider gets the input as it was given, and the consumer gets the audio as it
would without the adapter. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

from livekit import rtc
from livekit.agents import tts, utils
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT

from ...patching import Original, Patch

Audio = AsyncGenerator[tts.SynthesizedAudio, None]


def _run(original: Original, self: Any, output_emitter: Any) -> Any:
    self._hardened_emitter = output_emitter
    for status in self._fallback_adapter._status:
        status.needs_resampling = False  # done here instead, for any number of channels
    return original(self, output_emitter)


def _try_synthesize(original: Original, self: Any, **kwargs: Any) -> Audio:
    audio: Audio = original(self, **kwargs)
    if kwargs.get("recovering"):
        return audio
    if channel := kwargs.get("input_ch"):
        # Upstream has queued the text that it has read so far, without the flushes.
        channel._queue.clear()
        channel._queue.extend(
            self._input_buffer[: len(self._input_buffer) - self._input_ch.qsize()]
        )
    if kwargs["tts"].sample_rate != self._fallback_adapter.sample_rate:
        audio = _resampled(audio, self._fallback_adapter.sample_rate)
    return _in_takes(audio, self._hardened_emitter, chunked=channel is None)


async def _in_takes(audio: Audio, emitter: Any, *, chunked: bool) -> Audio:
    take = None
    try:
        async for event in audio:
            if chunked and take not in (None, event.request_id):
                await _catch_up(emitter)
                emitter._request_id = utils.shortuuid()
            take = event.request_id
            yield event
    except Exception:
        if take is not None:
            # Upstream now asks the emitter whether audio went out, and if not says it all again.
            await _catch_up(emitter)
        raise
    finally:
        await audio.aclose()


async def _catch_up(emitter: Any) -> None:
    emitter.flush()
    while not (emitter._write_ch.empty() or emitter._main_atask.done()):
        await asyncio.sleep(0)


async def _resampled(audio: Audio, sample_rate: int) -> Audio:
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


def plan(patch: Patch) -> None:
    patch.require(upstream._TTSStatus, "needs_resampling")
    patch.require(upstream.FallbackSynthesizeStream, "_input_buffer", "_input_ch")
    patch.require(tts.AudioEmitter, "_request_id")
    patch.require(utils.aio.Chan, "_queue")
    for stream in (upstream.FallbackChunkedStream, upstream.FallbackSynthesizeStream):
        patch.require(stream, "_fallback_adapter")
        patch.wrap(stream, "_run", bare=True)(_run)
        patch.wrap(stream, "_try_synthesize")(_try_synthesize)
