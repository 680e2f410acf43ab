"""An ordinary application, with its real providers, for test_restaurant.py to call."""

import asyncio

from livekit.agents import (
    Agent,
    AgentServer,
    AgentSession,
    AgentTask,
    JobContext,
    cli,
    function_tool,
    inference,
    llm,
)

diary: list[str] = []
transcripts: list[int] = []


class AskName(AgentTask[str]):
    def __init__(self) -> None:
        super().__init__(instructions="Ask for the caller's name.")

    async def on_enter(self) -> None:
        self.session.generate_reply()

    @function_tool
    async def record_name(self, name: str) -> None:
        """Record the caller's name."""
        self.complete(name)


class Host(Agent):
    def __init__(self) -> None:
        super().__init__(instructions="Take table bookings.")

    async def on_enter(self) -> None:
        self.session.generate_reply(instructions="Greet the caller.")

    @function_tool
    async def book(self, day: str) -> str:
        """Book a table."""
        name = await AskName()
        await asyncio.sleep(3)  # the diary is slow
        diary.append(f"{name} on {day}")
        return "Booked."


async def record_outcome(ctx: JobContext) -> None:
    if diary:
        ctx.tagger.success()
    else:
        ctx.tagger.fail(reason="no booking")


server = AgentServer()


@server.rtc_session(on_session_end=record_outcome)
async def entrypoint(ctx: JobContext) -> None:
    models = [inference.LLM("openai/gpt-4.1-mini"), inference.LLM("google/gemini-2.5-flash")]
    session: AgentSession[None] = AgentSession(
        stt="deepgram/nova-3", llm=llm.FallbackAdapter(models), tts="cartesia/sonic-3"
    )

    async def save_transcript() -> None:
        transcripts.append(len(session.history.items))

    ctx.add_shutdown_callback(save_transcript)
    await session.start(Host(), room=ctx.room)


if __name__ == "__main__":
    cli.run_app(server)
