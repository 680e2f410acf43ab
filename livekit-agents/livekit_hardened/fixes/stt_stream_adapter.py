"""Defect: `stt.StreamAdapter.recognize` retries and reports usage around a provider that does both.
A stream that is closed just as its provider fails leaves its VAD running.

Guarantee: usage is counted once, `max_retry=2` means three attempts, and the VAD stops.
Affects: every supported release.
"""

import asyncio
import contextlib
from types import SimpleNamespace
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, NOT_GIVEN, stt, utils, vad
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper

from ..patching import Original, Patch

_DEFAULTS = {"language": NOT_GIVEN, "conn_options": DEFAULT_API_CONNECT_OPTIONS}


async def _recognize(
    self: stt.StreamAdapter, buffer: utils.AudioBuffer, **request: Any
) -> stt.SpeechEvent:
    try:
        return await self._recognize_impl(buffer, **{**_DEFAULTS, **request})
    except Exception as error:
        self._emit_error(error, recoverable=False)
        raise


async def _run(original: Original, self: StreamAdapterWrapper, *args: Any, **kwargs: Any) -> None:
    """A cancellation that lands in upstream's clean-up skips the close of its VAD stream."""
    model = self._vad
    opened: list[vad.VADStream] = []

    def stream() -> vad.VADStream:
        opened.append(model.stream())
        return opened[-1]

    vars(self)["_vad"] = SimpleNamespace(stream=stream)
    try:
        await original(self, *args, **kwargs)
    except asyncio.CancelledError:
        for vad_stream in opened:
            with contextlib.suppress(RuntimeError):  # it has been closed
                vad_stream.end_input()
        raise
    finally:
        self._vad = model


def plan(patch: Patch) -> None:
    patch.uses(stt.StreamAdapter, "_recognize_impl", "recognize")
    patch.replace(stt.StreamAdapter, "recognize", _recognize)
    patch.uses(StreamAdapterWrapper, "_run", "_vad", "stream")
    patch.wrap(StreamAdapterWrapper, "_run", _run)
