"""The caller hangs up while a tool is stuck."""

import asyncio
import time

from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session

from livekit_hardened import TeardownBudget, set_teardown_budget

PATIENCE = 8
faults = Faults()


class Receptionist(Agent):
    @function_tool
    async def find_booking(self) -> None:
        """Find the caller's booking."""
        await faults.at("database")  # stands for a query that never returns


async def main() -> None:
    faults.hang("database")
    session = offline_session(faults, [ToolCall("find_booking")])
    set_teardown_budget(session, TeardownBudget(drain=2))
    closed = asyncio.Event()
    session.on("close", closed.set)
    await session.start(Receptionist(instructions="Help callers with their bookings."))
    session.generate_reply(user_input="Where is my booking?")
    await faults.reached("database")

    began = time.monotonic()
    session.shutdown()
    try:
        await asyncio.wait_for(closed.wait(), PATIENCE)
        print(f"close event after {time.monotonic() - began:.1f} s")
    except asyncio.TimeoutError:
        print(f"no close event after {PATIENCE} s")
    print(f"left open: {len(faults.still_open)} streams and devices")


if __name__ == "__main__":
    asyncio.run(main())
