"""Defect: the TTS adapter does not replay a flush to the next provider, joins the audio of a
request and of its retry under one id, and resamples stereo as if it were mono.

Guarantee: the next provider gets the input as it was given, and the consumer gets the audio as it
would without the adapter. Affects: every supported release.
"""

from __future__ import annotations

from typing import Any

from livekit.agents import tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.utils import aio

from ..patching import Original, Patch, Slot
from ..providers.audio import Audio, catch_up, resampled, start_over

_Chunked = upstream.FallbackChunkedStream
_Streamed = upstream.FallbackSynthesizeStream

_emitter = Slot[tts.AudioEmitter]("emitter")


def _run(
    original: Original,
    self: _Chunked | _Streamed,
    output_emitter: tts.AudioEmitter,
    *args: Any,
    **kwargs: Any,
) -> Any:
    _emitter.set(self, output_emitter)
    for status in self._fallback_adapter._status:
        status.needs_resampling = False  # done here instead, for any number of channels
    return original(self, output_emitter, *args, **kwargs)


def _try_synthesize(
    original: Original,
    self: _Chunked | _Streamed,
    *args: Any,
    tts: tts.TTS[Any],
    recovering: bool = False,
    **kwargs: Any,
) -> Audio:
    audio: Audio = original(self, *args, tts=tts, recovering=recovering, **kwargs)
    if recovering or (emitter := _emitter.get(self)) is None:
        return audio
    if isinstance(self, _Streamed) and type(kwargs["input_ch"]) is aio.Chan:
        # Upstream has queued the text that it has read so far, without the flushes.
        queue = kwargs["input_ch"]._queue
        queue.clear()
        queue.extend(self._input_buffer[: len(self._input_buffer) - self._input_ch.qsize()])
    if tts.sample_rate != self._fallback_adapter.sample_rate:
        audio = resampled(audio, self._fallback_adapter.sample_rate)
    return _keep_retries_apart(audio, emitter, chunked=isinstance(self, _Chunked))


async def _keep_retries_apart(audio: Audio, emitter: tts.AudioEmitter, *, chunked: bool) -> Audio:
    request_id = None
    try:
        async for event in audio:
            if chunked and request_id not in (None, event.request_id):
                await start_over(emitter)
            request_id = event.request_id
            yield event
    except Exception:
        if request_id is not None:
            # Upstream now asks the emitter whether audio went out, and if not says it all again.
            await catch_up(emitter)
        raise
    finally:
        await audio.aclose()


def plan(patch: Patch) -> None:
    patch.uses(_Streamed, "_run", "input_ch")
    for stream in (_Chunked, _Streamed):
        patch.uses(stream, "_run", "_try_synthesize", "needs_resampling")
        patch.wrap(stream, "_run", _run, bare=True)
        patch.wrap(stream, "_try_synthesize", _try_synthesize)
