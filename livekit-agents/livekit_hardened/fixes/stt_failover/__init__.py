"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md and docs/stt-failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from livekit.agents.stt import fallback_adapter as upstream
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper

from ...patching import Patch, attached
from ...providers.health import Adapters, close_adapter
from ...providers.transcription import voice
from . import recognize
from .stream import Failover

_Adapter, _Stream = upstream.FallbackAdapter, upstream.FallbackRecognizeStream
_adapters = Adapters(
    "_stt_instances", "stt_availability_changed", upstream.AvailabilityChangedEvent
)
_failover = attached("failover", lambda s: Failover(s, _adapters.health(s._fallback_adapter)))


async def _run(self: upstream.FallbackRecognizeStream) -> None:
    await _failover(self).run()


def _follow_caller(self: upstream.FallbackRecognizeStream, *_: Any, **__: Any) -> None:
    if session := voice.opening_session():
        voice.follow(session, _failover(self))


def plan(patch: Patch) -> None:
    patch.include(voice.plan)
    patch.replace(_Stream, "_run", _run)
    patch.knows_body(_Stream, "_try_recovery")  # only `_run` called it
    patch.after(_Stream, "__init__", _follow_caller)
    patch.uses(StreamAdapterWrapper, "_run", "_wrapped_stt", "recognize")
    recognize.plan(patch, _adapters)
    patch.wrap(_Adapter, "aclose", partial(close_adapter, _adapters))
