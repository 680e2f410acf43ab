"""Keeps every provider's timestamps on the timeline of the adapter's stream."""

from __future__ import annotations

import time

from livekit.agents.stt import RecognizeStream

from ...patching import Patch
from ...seams import upstream_is_at_least


def elapsed(outer: RecognizeStream) -> float | None:
    """From 1.9.0 a stream may have no timeline until its first frame has been read."""
    origin: float | None
    if upstream_is_at_least("1.9.0"):
        origin = outer._input_ch.input_started_at  # type: ignore[attr-defined, unused-ignore]
    else:
        origin = outer._start_time - outer.start_time_offset
    return None if origin is None else time.time() - origin


def join(outer: RecognizeStream, stream: RecognizeStream, *, replayed: float) -> None:
    """The provider's stream is about to get audio that began `replayed` seconds ago."""
    if (now := elapsed(outer)) is not None:
        allows_for_it = upstream_is_at_least("1.9.0")
        stream.start_time_offset = max(0.0, now if allows_for_it else now - replayed)


def plan(patch: Patch) -> None:
    patch.require(RecognizeStream, "_start_time", "start_time_offset")
    if upstream_is_at_least("1.9.0"):
        patch.require(RecognizeStream._InputChan, "input_started_at")  # type: ignore[attr-defined, unused-ignore]
