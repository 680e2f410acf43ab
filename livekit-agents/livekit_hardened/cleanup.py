"""livekit-plugins-faults 0.1.0 imports `stacks` from here."""

from .aio import stacks

__all__ = ["stacks"]
