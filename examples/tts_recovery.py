"""The primary voice has a short outage during a call."""

import asyncio

from livekit.agents import Agent, tts
from livekit.plugins.faults import TTS, Faults, offline_session


async def main() -> None:
    faults = Faults()
    backup = TTS(faults, name="backup")
    voice = tts.FallbackAdapter([TTS(faults, name="primary"), backup], max_retry_per_tts=0)

    async with offline_session(faults, tts=voice, stt=None) as session:
        await session.start(Agent(instructions="Be brief."))
        faults.fail("primary.stream")
        await session.say("Hello.")
        faults.recover()
        backup.requests.clear()
        for _ in range(5):
            await session.say("Anything else?")
    await voice.aclose()

    print(f"primary spoke {5 - len(backup.requests)} of the next 5 replies")


if __name__ == "__main__":
    asyncio.run(main())
