"""The silence that a caller hears when a streaming STT goes deaf: a whole session, on the real
clock, with the official plugins at their defaults and stand-in servers.
"""

import asyncio
import math

from livekit.plugins.faults import run

from plugins.stt_call import STTS, SttCall

QUESTION = "my balance please"
PATIENCE = 120  # longer than any plugin takes to notice a dead socket


async def extra_silence(plugin, fault, hedge_delay):
    """Seconds by which the reply begins later than in a healthy turn of the same session.

    Infinite unless the reply is to the caller's own words.
    """
    async with SttCall(plugin, hedge_delay) as call:
        await call.start()
        healthy = min([await call.ask(QUESTION) for _ in range(2)])
        assert (len(call.heard), call.backup.requests) == (2, 0)
        call.primary.fault = fault
        silence = await call.ask(QUESTION, PATIENCE)
        assert call.primary.hits[fault]
        has_words = call.heard[2:] == [f"{QUESTION}, heard by backup"]
        return silence - healthy if has_words else math.inf


def extra_silences(hedge_delay=None):
    """For each plugin and fault, all at once."""
    cases = [(plugin, fault) for plugin in STTS for fault in ("frozen", "silent")]

    async def main():
        delay = hedge_delay and float(hedge_delay)
        seconds = await asyncio.gather(*(extra_silence(*case, delay) for case in cases))
        return dict(zip(map(", ".join, cases), seconds, strict=True))

    return run(main(), virtual_time=False)
