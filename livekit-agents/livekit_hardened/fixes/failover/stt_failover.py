"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md and docs/stt-failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial

from livekit.agents.stt import fallback_adapter as upstream

from ...call import ownership
from ...patching import Patch
from ...providers.health import Adapters, close_adapter
from . import stt_recognize, stt_stream

_Adapter = upstream.FallbackAdapter
_adapters = Adapters(
    _Adapter,
    "_stt_instances",
    upstream._STTStatus,
    "stt_availability_changed",
    upstream.AvailabilityChangedEvent,
)


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    _adapters.require(patch, "recovering_recognize_task", "recovering_stream_task")
    stt_stream.plan(patch, _adapters)
    stt_recognize.plan(patch, _adapters)
    patch.wrap(_Adapter, "aclose", partial(close_adapter, _adapters))
