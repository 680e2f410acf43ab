"""The primary model takes 4 s to answer, and the backup 0.3 s. Runs on virtual time."""

import asyncio

from livekit.agents import Agent, llm
from livekit.plugins.faults import LLM, Faults, offline_session, run

from livekit_hardened import set_hedge_delay


async def main() -> None:
    faults = Faults()
    faults.delay("primary.request", 4)
    faults.delay("backup.request", 0.3)
    models = [LLM(faults, [f"This is the {name}."], name=name) for name in ("primary", "backup")]
    adapter = llm.FallbackAdapter(models)
    set_hedge_delay(adapter, 1)

    async with offline_session(faults, llm=adapter) as session:
        await session.start(Agent(instructions="Be brief."))
        reply = session.generate_reply(user_input="Hello?")
        await faults.reached("audio_output.frame")
        print(f"dead air: {asyncio.get_running_loop().time():.1f} s")
        await reply
        print(f"heard: {session.history.messages()[-1].text_content}")


if __name__ == "__main__":
    run(main())
