"""The one sound of these tests. It is a sine, because a constant level does not survive Opus."""

import math
import time
from array import array
from dataclasses import dataclass

PAUSE = 1.0  # a shorter silence is within one sound


def tone(seconds, rate):
    """400 Hz, as 16-bit mono samples."""
    step = 2 * math.pi * 400 / rate
    return array(
        "h", (int(9000 * math.sin(n * step)) for n in range(int(seconds * rate)))
    ).tobytes()


def is_loud(samples):
    return max(samples[::7], default=0) > 500


@dataclass
class Sound:
    began: float
    ended: float
    seconds: float = 0.0  # without its pauses


class Ear:
    """What the caller has heard of the agent, and when, by `time.monotonic()`."""

    def __init__(self):
        self.sounds = []

    @property
    def total(self):
        return sum(sound.seconds for sound in self.sounds)

    def hear(self, seconds):
        """A loud frame of this length has arrived."""
        now = time.monotonic()
        if not self.sounds or now - self.sounds[-1].ended > PAUSE:
            self.sounds.append(Sound(now, now))
        self.sounds[-1].ended = now
        self.sounds[-1].seconds += seconds

    def since(self, moment):
        return [sound for sound in self.sounds if sound.began > moment]
