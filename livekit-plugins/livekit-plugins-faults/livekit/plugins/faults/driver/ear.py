"""What has reached one participant, from any session."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass


@dataclass
class _Sound:
    began: float
    ends: float


class Ear:
    def __init__(self) -> None:
        self.heard: list[str] = []
        self._sounds: list[_Sound] = []

    def hear(self, began: float, ends: float) -> None:
        self._sounds.append(_Sound(began, ends))

    def cut_off(self) -> None:
        """What was queued to play will not."""
        at = now()
        self._sounds = [_Sound(s.began, min(s.ends, at)) for s in self._sounds if s.began <= at]

    def has_heard_since(self, start: float) -> bool:
        return bool(self._sounds) and self._sounds[-1].began >= start

    def longest_silence(self, start: float, end: float) -> float:
        """From `start` to the last sound, or to `end` if that is later."""
        longest, silent_from = 0.0, start
        for sound in self._sounds:
            longest = max(longest, sound.began - silent_from)
            silent_from = max(silent_from, sound.ends)
        return max(longest, end - silent_from)


def now() -> float:
    return asyncio.get_running_loop().time()
