"""The silence that a caller hears when an LLM or a TTS fails: a whole session, on the real clock,
with the official plugins at their defaults and stand-in servers.
"""

from livekit.plugins.faults import run

from plugins.default_call import DefaultCall

PATIENCE = 45  # longer than any plugin's timeouts and retries together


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


def requests_to_backups(*plugins):
    async def main():
        async with DefaultCall(*plugins, hedge_delay=1) as call:
            for _ in range(5):
                await call.ask()
            assert len(call.replies) == 5
            return call.llm.backup.requests + call.tts.backup.requests

    return run(main(), virtual_time=False)
