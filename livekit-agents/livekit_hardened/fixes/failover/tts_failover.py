"""Defect: the TTS adapter waits for ever on a silent provider or probe, leaves a provider that
serves requests marked down, announces a recovery twice, hides a failure in mid-reply, and its
probes outlive their session.

Guarantee: see docs/failover.md. Affects: every supported release.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

from livekit.agents import APIConnectionError, tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.utils import aio

from ...call import ownership
from ...patching import Original, Patch, Slot
from ...providers.health import Adapters, close_adapter, discard_output, probed_by, probing_the_rest
from ...seams import upstream_is_at_least
from . import tts_race
from .tts_race import ChunkedRace, StreamedRace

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

_race = Slot[ChunkedRace | StreamedRace]("race")


def _new_race(stream: _Chunked | _Streamed, *, is_probe: bool) -> ChunkedRace | StreamedRace:
    health = _adapters.health(stream._fallback_adapter)
    if isinstance(stream, _Chunked):
        return ChunkedRace(stream, health, is_probe=is_probe)
    return StreamedRace(stream, health, is_probe=is_probe)


async def _run(
    original: Original,
    self: _Chunked | _Streamed,
    output_emitter: tts.AudioEmitter,
    *args: Any,
    **kwargs: Any,
) -> None:
    race = _race.set(self, _new_race(self, is_probe=False))
    with probing_the_rest(race.health, self):
        try:
            race.begin()
            await original(self, output_emitter, *args, **kwargs)
        finally:
            _race.clear(self)
            await race.aclose()
    if error := race.cut_short_by:
        # Upstream ends as if all had been said. An error would drop the audio that it still holds.
        output_emitter.end_input()
        await output_emitter.join()
        raise APIConnectionError(f"the TTS failed after its audio had begun: {error}") from error


def _try_synthesize(
    original: Original,
    self: _Chunked | _Streamed,
    *args: Any,
    tts: tts.TTS[Any],
    recovering: bool = False,
    **kwargs: Any,
) -> Any:
    request = partial(original, self, *args, recovering=recovering, **kwargs)
    if recovering:
        return _new_race(self, is_probe=True).probe(tts, lambda provider: request(tts=provider))
    race = _race.get(self)
    return race.turn(tts, partial(race.ask, request, tts)) if race else request(tts=tts)


def _share_text(self: _Streamed, *_: object, **__: object) -> None:
    if isinstance(race := _race.get(self), StreamedRace):
        race.share_text()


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


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, *(_PROBE_FIELDS if upstream_is_at_least("1.6.9") else ()))
    if upstream_is_at_least("1.9.0"):
        patch.require(upstream, "_in_recovery_probe")
    patch.require(_Streamed, "_pushed_tokens")
    patch.calls(tts.AudioEmitter, "end_input")
    patch.awaits(tts.AudioEmitter, "join")
    tts_race.plan(patch)
    for name in ("push_text", "flush", "end_input"):
        patch.after(_Streamed, name, _share_text)
    for stream, probe in ((_Chunked, _probe_chunked), (_Streamed, _probe_streamed)):
        patch.require(stream, "_fallback_adapter", "_conn_options")
        patch.uses(stream, "_run", "_try_synthesize", "_try_recovery", "available")
        # Outermost, since upstream must see a failure in the same step as `Health` does.
        patch.wrap(stream, "_try_synthesize", _try_synthesize, outermost=True)
        patch.replace(stream, "_try_recovery", probe)
        patch.wrap(stream, "_run", _run, bare=True)
    patch.wrap(upstream.FallbackAdapter, "aclose", partial(close_adapter, _adapters))
