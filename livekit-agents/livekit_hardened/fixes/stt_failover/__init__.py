"""Defect: the STT adapter loses the audio that a failed provider had not read, probes it only once,
waits for ever on a silent one, and leaves probes running after their stream has closed.

Guarantee: see docs/failover.md and docs/stt-failover.md. Affects: every supported release.
"""

from __future__ import annotations

from functools import partial

from livekit.agents.stt import fallback_adapter as upstream

from ...patching import Patch
from ...providers.health import Adapters, close_adapter
from ...session import lifecycle
from . import recognize, stream

_Adapter = upstream.FallbackAdapter
_adapters = Adapters(
    "_stt_instances", "stt_availability_changed", upstream.AvailabilityChangedEvent
)


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    stream.plan(patch, _adapters)
    recognize.plan(patch, _adapters)
    patch.wrap(_Adapter, "aclose", partial(close_adapter, _adapters))
