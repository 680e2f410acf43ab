"""What an application is told about a stall. It holds names, times and places, and no speech."""

import time
from dataclasses import dataclass, field
from typing import Literal

from ..aio.report import Location

Cause = Literal[
    "tool",
    "hook",
    "node",
    "stt",
    "llm",
    "tts",
    "realtime",
    "audio_output",
    "turn_detector",
    "toolset",
    "handoff",
    "event_loop",
    "unknown",
]

EMPTY_REPLY = "empty reply"


@dataclass(frozen=True)
class Stall:
    """The caller is owed a reply, and has heard nothing for too long."""

    cause: Cause
    """The kind of thing that is being waited for."""
    name: str
    """Which one, such as `tool 'find_booking'` or a provider's label."""
    duration: float
    """Seconds of silence so far, without those in which the caller spoke."""
    location: Location | None = None
    """Where it is waiting, or where it raised."""
    error: str | None = None
    """The type of its exception, or `empty reply`, if it has failed and no reply is coming."""
    created_at: float = field(default_factory=time.time, compare=False)
    """When it was reported, on the clock of upstream's events."""

    def __str__(self) -> str:
        what = f"{self.name} failed ({self.error})" if self.error else f"waiting for {self.name}"
        place = f", at {self.location}" if self.location else ""
        return f"the caller has heard nothing for {self.duration:.1f} s: {what}{place}"
