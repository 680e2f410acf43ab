"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md and docs/stt-failover.md. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from livekit.agents import metrics, stt, utils
from livekit.agents.stt import fallback_adapter as upstream

from ...call import ownership
from ...patching import Original, Patch, Slot
from ...providers.attempt import Attempt, follow_errors
from ...providers.health import Adapters, close_adapter
from ...providers.race import Race
from . import stt_stream

_Adapter = upstream.FallbackAdapter
_adapters = Adapters(
    _Adapter,
    "_stt_instances",
    upstream._STTStatus,
    "stt_availability_changed",
    upstream.AvailabilityChangedEvent,
)


class _Race(Race[stt.SpeechEvent]):
    def __init__(
        self, adapter: _Adapter, audio: utils.AudioBuffer, *, is_probe: bool = False
    ) -> None:
        super().__init__(_adapters.health(adapter), adapter._attempt_timeout, is_probe=is_probe)
        self._audio = audio

    def is_content(self, output: stt.SpeechEvent) -> bool:
        return any(alternative.text.strip() for alternative in output.alternatives)

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.STTMetrics:
        return metrics.STTMetrics(
            audio_duration=utils.audio.calculate_audio_duration(self._audio),
            streamed=False,
            **fields,
        )


# On the calling task, since this kind of request has no object of its own.
_race = Slot[_Race]("race")


async def _try_recognize(
    original: Original,
    self: _Adapter,
    *args: Any,
    stt: stt.STT[Any],
    buffer: utils.AudioBuffer,
    recovering: bool = False,
    **request: Any,
) -> Any:
    recognize = partial(original, self, *args, buffer=buffer, recovering=recovering, **request)

    async def ask(provider: Any) -> AsyncGenerator[Any, None]:
        yield await recognize(stt=provider)

    if recovering:
        events = _Race(self, buffer, is_probe=True).probe(stt, ask)
    elif race := _race.get(asyncio.current_task()):
        events = race.turn(stt, ask)
    else:
        return await recognize(stt=stt)
    async with contextlib.aclosing(events):
        [event] = [event async for event in events]
    return event


def _try_recovery(self: _Adapter, *, stt: stt.STT[Any], **request: Any) -> None:
    probe = partial(self._try_recognize, stt=stt, recovering=True, **request)
    _adapters.health(self).probe(stt, "recovering_recognize_task", probe)


async def _recognize_and_probe(
    original: Original, self: _Adapter, buffer: utils.AudioBuffer, **request: Any
) -> Any:
    race = _race.set(task := asyncio.current_task(), _Race(self, buffer))
    try:
        race.begin()
        event = await original(self, buffer, **request)
    finally:
        _race.clear(task)
        await race.aclose()
    for provider in race.health.behind_first_available():
        self._try_recovery(stt=provider, buffer=buffer, **request)
    return event


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, "recovering_recognize_task", "recovering_stream_task")
    stt_stream.plan(patch, _adapters)
    patch.require(metrics.STTMetrics, "audio_duration", "streamed")
    patch.uses(_Adapter, "_recognize_impl", "_try_recognize", "_try_recovery", "available")
    patch.require(_Adapter, "_attempt_timeout")
    patch.wrap(_Adapter, "_try_recognize", _try_recognize)
    patch.replace(_Adapter, "_try_recovery", _try_recovery)
    patch.wrap(_Adapter, "_recognize_impl", _recognize_and_probe)
    patch.wrap(_Adapter, "aclose", partial(close_adapter, _adapters))
    follow_errors(patch, stt.STT)
