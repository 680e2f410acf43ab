"""Defect: the TTS adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, announces a recovery twice, and its probes outlive their session.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from livekit.agents import tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.tts.stream_adapter import StreamAdapterWrapper
from livekit.agents.utils import aio

from ...patching import Original, Patch
from .health import close_adapter, drain, run_and_probe, tracker
from .silence import Attempt, watch_streams

_health = tracker("tts", upstream.AvailabilityChangedEvent)


def _try_synthesize(
    original: Original, self: Any, *, tts: Any, recovering: bool = False, **kwargs: Any
) -> Any:
    audio = original(self, tts=tts, recovering=recovering, **kwargs)
    health = _health(self._fallback_adapter)
    return health.attempt(tts, audio, self._conn_options.timeout, probe=recovering)


def _probe_chunked(self: Any, provider: Any) -> None:
    self._hardened_probed.add(id(provider))
    _health(self._fallback_adapter).probe(
        provider,
        "recovering_synthesize_task",
        lambda: drain(self._try_synthesize(tts=provider, recovering=True)),
    )


def _probe_streamed(self: Any, provider: Any) -> None:
    async def probe() -> None:
        text = aio.Chan[str]()
        for token in tokens:
            text.send_nowait(token)
        text.close()
        once = dataclasses.replace(self._conn_options, max_retry=0)
        await drain(
            self._try_synthesize(tts=provider, input_ch=text, conn_options=once, recovering=True)
        )

    if tokens := list(self._pushed_tokens):
        self._hardened_probed.add(id(provider))
        _health(self._fallback_adapter).probe(provider, "recovering_stream_task", probe)


def _audio_is_owed(stream: Any, attempt: Attempt) -> Callable[[], bool]:
    """Until its text is flushed, a provider may be waiting for the rest of a sentence. While its
    audio is ahead of the caller, it may be pacing itself.
    """

    def owed() -> bool:
        flushed = stream._input_ended or (stream._mtc_pending_texts and not attempt.plays_until)
        return bool(flushed) and asyncio.get_running_loop().time() >= attempt.plays_until

    return owed


def plan(patch: Patch) -> None:
    chunked, streamed = upstream.FallbackChunkedStream, upstream.FallbackSynthesizeStream
    patch.require(upstream.FallbackAdapter, "_tts_instances", "_status")
    patch.require(streamed, "_pushed_tokens", "_input_ended", "_mtc_pending_texts")
    for stream, probe in ((chunked, _probe_chunked), (streamed, _probe_streamed)):
        patch.require(stream, "_fallback_adapter", "_conn_options")
        patch.wrap(stream, "_try_synthesize")(_try_synthesize)
        patch.replace(stream, "_try_recovery", probe)
        patch.wrap(stream, "_run", bare=True)(partial(run_and_probe, _health))
    patch.wrap(upstream.FallbackAdapter, "aclose")(partial(close_adapter, _health))
    watch_streams(patch, tts.ChunkedStream, "_tts", (chunked,))
    relays = (streamed, StreamAdapterWrapper)
    watch_streams(patch, tts.SynthesizeStream, "_tts", relays, _audio_is_owed)
