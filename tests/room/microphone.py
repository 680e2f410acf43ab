"""A scripted participant's audio track."""

import asyncio
import fractions
import functools
import time

import av
from aiortc import MediaStreamTrack

from room.sound import tone

RATE, SAMPLES = 48000, 960


@functools.cache
def opus_packet(loud):
    """One packet of a steady sound. Sending it over and over costs no encoding."""
    samples = tone(SAMPLES / RATE, RATE) if loud else bytes(2 * SAMPLES)
    codec = av.CodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format = RATE, "mono", "s16"
    packets = []
    for n in range(20):
        frame = av.AudioFrame(format="s16", layout="mono", samples=SAMPLES)
        frame.planes[0].update(samples)
        frame.sample_rate, frame.pts = RATE, n * SAMPLES
        packets += codec.encode(frame)
    return bytes(packets[-1])


class Microphone(MediaStreamTrack):
    """Sends in real time: a tone while its owner is speaking, and otherwise silence."""

    kind = "audio"

    def __init__(self, owner):
        super().__init__()
        self._owner, self._sent, self._began = owner, 0, 0.0

    async def recv(self):
        self._began = self._began or time.monotonic()
        await asyncio.sleep(max(0.0, self._began + self._sent / RATE - time.monotonic()))
        packet = av.Packet(opus_packet(self._owner.speaking))
        packet.pts, packet.time_base = self._sent, fractions.Fraction(1, RATE)
        self._sent += SAMPLES
        return packet
