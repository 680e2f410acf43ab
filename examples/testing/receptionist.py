"""An ordinary agent, for test_receptionist.py to hang up on."""

import asyncio

from livekit.agents import Agent, function_tool


class Receptionist(Agent):
    def __init__(self) -> None:
        super().__init__(instructions="Take table bookings.")
        self.bookings: list[str] = []

    async def on_enter(self) -> None:
        self.keep_alive = asyncio.create_task(self.ping_the_diary())
        await self.session.say("Good evening.")

    async def on_exit(self) -> None:
        self.keep_alive.cancel()  # without this, the tests fail and point at the line below

    async def ping_the_diary(self) -> None:
        while True:
            await asyncio.sleep(30)

    @function_tool
    async def book(self, day: str) -> str:
        """Book a table."""
        await asyncio.sleep(3)  # the diary is slow
        self.bookings.append(day)
        return "Booked."
