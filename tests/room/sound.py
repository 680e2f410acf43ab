"""The one sound of these tests. It is a sine, because a constant level does not survive Opus."""

import math
from array import array


def tone(seconds, rate):
    """400 Hz, as 16-bit mono samples."""
    step = 2 * math.pi * 400 / rate
    return array(
        "h", (int(9000 * math.sin(n * step)) for n in range(int(seconds * rate)))
    ).tobytes()


def is_loud(samples):
    return max(samples[::7], default=0) > 500
