"""The caller hangs up as a 40 s card charge begins. Runs on virtual time."""

import asyncio

from livekit.agents import Agent, function_tool
from livekit.plugins.faults import Faults, ToolCall, offline_session, run

faults = Faults()


def tell(what: str) -> None:
    print(f"{what} after {asyncio.get_running_loop().time():.0f} s")


class Teller(Agent):
    @function_tool
    async def charge(self) -> str:
        """Charge the caller's card."""
        await faults.at("bank")
        tell("card charged")
        return "Paid."


async def main() -> None:
    faults.delay("bank", 40)
    session = offline_session(faults, [ToolCall("charge")])
    session.on("close", lambda: tell("close event"))
    await session.start(Teller(instructions="Take payments."))
    session.generate_reply(user_input="I would like to pay.")
    await faults.reached("bank")

    session.shutdown(drain=False)
    await asyncio.sleep(60)
    outputs = [item.output for item in session.history.items if item.type == "function_call_output"]
    print(f"tool results in the history: {outputs}")


if __name__ == "__main__":
    run(main())
