"""The silence that a caller hears when a streaming STT goes deaf: a whole session, on the real
clock, with the official plugins at their defaults and stand-in servers.
"""

import asyncio
import gc
import math

from livekit.plugins.faults import run

from plugins.stt_call import STTS, SttCall

QUESTION = "my balance please"
PATIENCE = 120  # longer than any plugin takes to notice a dead socket


async def measure(plugin, fault, hedge_delay, results):
    async with SttCall(plugin, hedge_delay) as call:
        await call.start()
        healthy = min([await call.ask(QUESTION) for _ in range(2)])
        assert (len(call.heard), call.backup.requests) == (2, 0)
        call.primary.fault = fault
        silence = await call.ask(QUESTION, PATIENCE)
        assert call.primary.hits[fault]
        has_words = call.heard[2:] == [f"{QUESTION}, heard by backup"]
        results[plugin, fault] = silence - healthy if has_words else math.inf


def extra_silences(hedge_delay=None):
    """For each plugin and fault at once: how much later the reply begins than in a healthy turn of
    the same session. Infinite unless the reply is to the caller's own words.
    """
    cases, results = [(plugin, fault) for plugin in STTS for fault in ("frozen", "silent")], {}

    async def main():
        delay = hedge_delay and float(hedge_delay)
        calls = [asyncio.create_task(measure(*case, delay, results)) for case in cases]
        ended, _ = await asyncio.wait(calls, timeout=PATIENCE + 30)  # stock's close has no bound
        await asyncio.gather(*ended)

    gc.freeze()
    run(main(), virtual_time=False)
    return {", ".join(case): results[case] for case in cases}
