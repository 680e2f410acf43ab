"""A complete worker whose transcript, outcome and billing survive a stuck tool.

Set LIVEKIT_URL, LIVEKIT_API_KEY and LIVEKIT_API_SECRET, and run `python examples/worker.py dev`.
Its models come from LiveKit Inference. The budgets suit a 30 s grace period: see docs/deploying.md.
"""

import asyncio
import logging

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, cli, function_tool

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget

logger = logging.getLogger("receptionist")
server = AgentServer(drain_timeout=5, shutdown_process_timeout=8, session_end_timeout=3)


class Receptionist(Agent):
    def __init__(self) -> None:
        super().__init__(instructions="You take table bookings by phone. Be brief.")
        self.booked = False

    async def on_enter(self) -> None:
        self.session.generate_reply(instructions="Greet the caller.")

    @function_tool
    async def book(self, day: str, guests: int) -> str:
        """Book a table."""
        await asyncio.sleep(1)  # your booking system goes here
        self.booked = True
        return f"Booked for {guests} on {day}."


async def on_session_end(ctx: JobContext) -> None:
    report = ctx.make_session_report()
    logger.info("the transcript has %d items", len(report.chat_history.items))


@server.rtc_session(on_session_end=on_session_end)
async def entrypoint(ctx: JobContext) -> None:
    agent = Receptionist()
    session: AgentSession[None] = AgentSession(
        stt="deepgram/nova-3", llm="openai/gpt-4.1-mini", tts="cartesia/sonic-3"
    )
    set_teardown_budget(session, TeardownBudget(drain=8, close=3))

    @session.on("close")
    def record_outcome() -> None:
        if agent.booked:
            ctx.tagger.success("table booked")
        else:
            ctx.tagger.fail("no booking")
        if (report := close_report(session)) and report.degraded:
            ctx.tagger.add("close:degraded")
        ctx.shutdown()

    async def bill() -> None:
        logger.info("usage to bill: %s", session.usage)

    ctx.add_shutdown_callback(bill)
    await session.start(agent, room=ctx.room)


if __name__ == "__main__":
    cli.run_app(server)
