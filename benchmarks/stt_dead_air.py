"""The silence that a caller hears when a streaming STT goes deaf: a whole session, on the real
clock, with the official plugins at their defaults and stand-in servers.
"""

import asyncio
import gc
import math

from livekit.plugins.faults import run

from plugins.inference_call import InferenceCall
from plugins.stt_call import STTS, SttCall

QUESTION = "my balance please"
PATIENCE = 120  # longer than any plugin takes to notice a dead socket
INFERENCE_PATIENCE = 60


def run_all(measures):
    async def main():
        calls = [asyncio.create_task(call) for call in measures()]
        ended, _ = await asyncio.wait(calls, timeout=PATIENCE + 30)  # stock's close has no bound
        await asyncio.gather(*ended)

    gc.freeze()
    run(main(), virtual_time=False)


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
    delay = hedge_delay and float(hedge_delay)
    run_all(lambda: [measure(*case, delay, results) for case in cases])
    return {", ".join(case): results[case] for case in cases}


async def measure_inference(has_backup, results):
    async with InferenceCall(adapters=has_backup, tool=False) as call:
        await call.start()
        healthy = min([await call.ask() for _ in range(2)])
        server = call.stt.primary
        server.fault, server.strikes_left = "frozen", math.inf if has_backup else 1
        silences = []
        while len(silences) < 4 and math.inf not in silences:
            silences.append(await call.ask(INFERENCE_PATIENCE))
        assert server.hits["frozen"]
        results += healthy, max(silences)


def on_inference(adapters=None):
    """A healthy turn's silence on `inference.*`, and the longest of four after the STT has frozen.

    It is infinite if a turn has no reply. With adapters, the fault lasts.
    """
    results = []
    run_all(lambda: [measure_inference(bool(adapters), results)])
    return results
