import timeit

import pyee
from livekit import rtc


class Listener:
    def handle(self, event):
        pass


def seconds(emitter):
    for _ in range(3):
        emitter.on("event", Listener().handle)
    return min(timeit.repeat(lambda: emitter.emit("event", 1), number=2000, repeat=5))


def emit_over_pyee():
    return seconds(rtc.EventEmitter()) / seconds(pyee.EventEmitter())
