"""Handlers subscribe to a model's metrics before the session starts."""

import asyncio

from livekit.agents import Agent
from livekit.plugins.faults import LLM, Faults, offline_session

HANDLERS = 50


async def main() -> None:
    faults = Faults()
    model = LLM(faults)
    seen: dict[int, str | None] = {}
    for n in range(HANDLERS):
        model.on("metrics_collected", lambda metrics, *, n=n: seen.update({n: metrics.speech_id}))

    async with offline_session(faults, llm=model, stt=None) as session:
        await session.start(Agent(instructions="Be brief."))
        await session.generate_reply(user_input="Hello.")

    print(f"handlers ran in order: {list(seen) == sorted(seen)}")
    print(f"saw speech_id: {sum(map(bool, seen.values()))} of {HANDLERS}")


if __name__ == "__main__":
    asyncio.run(main())
