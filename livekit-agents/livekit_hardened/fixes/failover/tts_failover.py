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

from ...call import ownership
from ...patching import Original, Patch
from ...providers.health import Adapters, close_adapter, discard_output, probed_by, run_and_probe
from ...providers.silence import Attempt, watch_streams
from ...seams import upstream_is_at_least

_Chunked = upstream.FallbackChunkedStream
_Streamed = upstream.FallbackSynthesizeStream
_PROBE_FIELDS = ("recovering_synthesize_task", "recovering_stream_task")
_adapters = Adapters(
    upstream.FallbackAdapter,
    "_tts_instances",
    upstream._TTSStatus,
    "tts_availability_changed",
    upstream.AvailabilityChangedEvent,
)


def _try_synthesize(
    original: Original,
    self: _Chunked | _Streamed,
    *args: Any,
    tts: tts.TTS[Any],
    recovering: bool = False,
    **kwargs: Any,
) -> Any:
    audio = original(self, *args, tts=tts, recovering=recovering, **kwargs)
    health = _adapters.health(self._fallback_adapter)
    return health.attempt(tts, audio, self._conn_options.timeout, probe=recovering)


def _probe(
    stream: _Chunked | _Streamed, provider: tts.TTS[Any], field: str, **request: Any
) -> None:
    async def probe() -> None:
        if upstream_is_at_least("1.9.0"):  # or its notices would pass for those of a real request
            upstream._in_recovery_probe.set(True)  # type: ignore[attr-defined, unused-ignore]
        await discard_output(stream._try_synthesize(tts=provider, recovering=True, **request))

    probed_by(stream).add(id(provider))
    _adapters.health(stream._fallback_adapter).probe(provider, field, probe)


def _probe_chunked(self: _Chunked, provider: tts.TTS[Any]) -> None:
    _probe(self, provider, _PROBE_FIELDS[0])


def _probe_streamed(self: _Streamed, provider: tts.TTS[Any]) -> None:
    if self._pushed_tokens:
        text = aio.Chan[str]()
        for token in self._pushed_tokens:
            text.send_nowait(token)
        text.close()
        once = dataclasses.replace(self._conn_options, max_retry=0)
        _probe(self, provider, _PROBE_FIELDS[1], input_ch=text, conn_options=once)


def _audio_is_owed(stream: tts.SynthesizeStream, attempt: Attempt) -> Callable[[], bool]:
    """Until its text is flushed, a provider may be waiting for the rest of a sentence. While its
    audio is ahead of the caller, it may be pacing itself.
    """

    def owed() -> bool:
        flushed = stream._input_ended or (stream._mtc_pending_texts and not attempt.plays_until)
        return bool(flushed) and asyncio.get_running_loop().time() >= attempt.plays_until

    return owed


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, *_PROBE_FIELDS * upstream_is_at_least("1.6.9"))
    if upstream_is_at_least("1.9.0"):
        patch.require(upstream, "_in_recovery_probe")
    patch.require(_Streamed, "_pushed_tokens", "_input_ended", "_mtc_pending_texts")
    for stream, probe in ((_Chunked, _probe_chunked), (_Streamed, _probe_streamed)):
        patch.require(stream, "_fallback_adapter", "_conn_options")
        patch.uses(stream, "_run", "_try_synthesize", "_try_recovery")
        # Outermost, since upstream must see a failure in the same step as `Health` does.
        patch.wrap(stream, "_try_synthesize", _try_synthesize, outermost=True)
        patch.replace(stream, "_try_recovery", probe)
        patch.wrap(stream, "_run", partial(run_and_probe, _adapters), bare=True)
    patch.wrap(upstream.FallbackAdapter, "aclose", partial(close_adapter, _adapters))
    watch_streams(patch, tts.ChunkedStream, "_tts", (_Chunked,))
    relays = (_Streamed, StreamAdapterWrapper)
    watch_streams(patch, tts.SynthesizeStream, "_tts", relays, _audio_is_owed)
