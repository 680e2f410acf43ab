"""The caller hangs up at three bad moments, at default settings. Runs on virtual time."""

import asyncio
from collections.abc import Callable

from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session, run

PATIENCE = 600


class Teller(Agent):
    def __init__(self, faults: Faults) -> None:
        super().__init__(instructions="Take payments.")
        self.faults = faults

    @function_tool
    async def charge(self) -> str:
        """Charge the caller's card."""
        await self.faults.at("bank")
        return "Paid."


async def hang_up(title: str, script: Callable[[Faults], object]) -> None:
    script(faults := Faults())
    session = offline_session(faults, [ToolCall("charge")], session_close_transcript_timeout=0)
    closed = asyncio.Event()
    session.on("close", closed.set)
    await session.start(Teller(faults))
    session.generate_reply(user_input="I would like to pay.")
    await faults.reached("bank")
    await asyncio.sleep(0.1)

    clock = asyncio.get_running_loop().time
    began = clock()
    session.shutdown(drain=False)
    try:
        await asyncio.wait_for(closed.wait(), PATIENCE)
    except asyncio.TimeoutError:
        print(f"{title}: no close event after {PATIENCE} s")
        return
    results = [item.output for item in session.history.items if item.type == "function_call_output"]
    print(f"{title}: closed after {clock() - began:.0f} s, with {results}")


if __name__ == "__main__":
    run(hang_up("40 s payment", lambda faults: faults.delay("bank", 40)))
    run(hang_up("stuck tool", lambda faults: faults.hang("bank")))
    run(hang_up("stuck STT", lambda faults: faults.hang("stt.close")))
