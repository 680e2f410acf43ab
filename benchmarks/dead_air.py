"""The silence that a caller hears when an LLM or a TTS fails: a whole session, on the real clock,
with the official plugins at their defaults and stand-in servers.
"""

import math

from livekit.plugins.faults import run

from plugins.default_call import DefaultCall
from support import now

PATIENCE = 45  # longer than any plugin's timeouts and retries together
INFERENCE = ("inference_llm", "inference_tts")
FIRST_TOKEN, FIRST_AUDIO = 0.3, 0.1  # with the first sentence's words, a turn waits about 0.9 s


def extra_silence(plugin, fault, hedge_delay=None):
    """Seconds by which the reply begins later than in a healthy turn of the same session."""

    async def main():
        async with DefaultCall(plugin, hedge_delay=hedge_delay and float(hedge_delay)) as call:
            healthy = min([await call.ask() for _ in range(2)])
            call.tested.primary.fault = fault
            silence = await call.ask(PATIENCE)
            assert call.tested.primary.hits[fault]
            return silence - healthy

    return run(main(), virtual_time=False)


def on_inference(kind, fault, adapters=None):
    """A healthy turn's silence, and that of a turn with the fault, on `inference.*`.

    The silence of a turn is all the time in which the reply is owed and nothing is heard. It is
    infinite if the end of the reply is never said. With adapters, the fault lasts.
    """

    async def turn(call):
        call.speaker.forget()
        began = now()
        await call.session.generate_reply(user_input="balance please")
        heard = sum(call.speaker.voices().values())
        return now() - began - heard, heard

    async def main():
        async with DefaultCall(f"inference_{kind}", *INFERENCE, adapters=bool(adapters)) as call:
            for pair, seconds in ((call.llm, FIRST_TOKEN), (call.tts, FIRST_AUDIO)):
                pair.primary.thinking_seconds = pair.backup.thinking_seconds = seconds
            healthy, whole = min([await turn(call) for _ in range(2)])
            server = call.tested.primary
            server.fault, server.strikes_left = fault, math.inf if adapters else 1
            silence, heard = await turn(call)
            assert server.hits[fault]
            return healthy, silence if heard > whole - 0.1 else math.inf

    return run(main(), virtual_time=False)


def requests_to_backups(*plugins):
    async def main():
        async with DefaultCall(*plugins, hedge_delay=1) as call:
            for _ in range(5):
                await call.ask()
            assert len(call.replies) == 5
            return call.llm.backup.requests + call.tts.backup.requests

    return run(main(), virtual_time=False)
