"""Keep a caller company through a stall, and hang up if the agent cannot answer.

It runs offline. The stall timeout is shortened here, so that you need not wait for it.
"""

import asyncio
import os

from livekit.agents import Agent, AgentSession, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session

from livekit_hardened import Stall, on_stall


def handle_stalls(session: AgentSession) -> None:
    stalls = 0

    async def say(text: str) -> bool:
        """False if the voice itself is what is stuck."""
        # say() waits its turn. A tool or hook does not hold the turn, but a stuck reply does.
        if session.current_speech is not None:
            session.interrupt(force=True)
        speech = session.say(text, allow_interruptions=False)
        try:
            await asyncio.wait_for(speech.wait_for_playout(), 8)
        except asyncio.TimeoutError:
            return False
        return bool(speech.chat_items)

    async def respond(stall: Stall) -> None:
        nonlocal stalls
        if stall.cause != "tool":  # a slow booking may yet succeed
            stalls += 1
        reply_is_lost = stall.error is not None or session.current_speech is not None
        if stalls > 2:
            await say("Sorry, please call back later.")
            await session.aclose()  # or transfer the caller
        elif not await say("One moment, please."):
            await session.aclose()
        elif reply_is_lost:
            session.generate_reply()

    on_stall(session, respond)


class Receptionist(Agent):
    def __init__(self, faults: Faults) -> None:
        super().__init__(instructions="Help callers with their bookings.")
        self.faults = faults

    @function_tool
    async def find_booking(self) -> str:
        """Find the caller's booking."""
        await self.faults.at("database")  # stands for a slow query
        return "Tuesday at nine"


async def main() -> None:
    faults = Faults()
    faults.delay("database", 2)
    session = offline_session(faults, [ToolCall("find_booking"), "It is on Tuesday at nine."])
    handle_stalls(session)

    @session.on("conversation_item_added")
    def show(event) -> None:
        if event.item.type == "message":
            print(f"{event.item.role}: {event.item.text_content}")

    await session.start(Receptionist(faults))
    await session.generate_reply(user_input="When is my booking?")
    await session.aclose()


if __name__ == "__main__":
    os.environ.setdefault("LIVEKIT_HARDENED_STALL_TIMEOUT", "1")
    asyncio.run(main())
