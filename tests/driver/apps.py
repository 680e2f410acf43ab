"""Small applications for the driver's tests to call."""

import asyncio

from livekit.agents import Agent, AgentServer, AgentSession, function_tool, get_job_context, llm
from livekit.plugins.faults import ToolCall

from support import before

# These releases drop the result of a tool if the caller hangs up before the reply to it.
UPSTREAMS_LOSS = ["the history lacks its result"] if before("1.6.6") else []
SIP = {"sip.phoneNumber": "+15550100"}
CHARGE = ToolCall("charge", {"cents": 500})


class Teller(Agent):
    def __init__(self, paid=None, seconds=3, **options):
        super().__init__(instructions="", **options)
        self.paid, self.seconds = [] if paid is None else paid, seconds

    @function_tool
    async def charge(self, cents: int, tip: int = 0):
        """Charge the card."""
        await asyncio.sleep(self.seconds)
        self.paid.append(cents + tip)
        return "Paid."

    @function_tool
    async def crash(self):
        """Fail at once."""
        raise KeyError("card")

    @function_tool
    async def tag(self):
        """Tag the job."""
        get_job_context().tagger.success()
        return "Tagged."


class KeyedRealtime(llm.RealtimeModel):
    def __init__(self):
        raise ValueError("no key")

    session = aclose = None


def realtime_session():
    return AgentSession(llm=KeyedRealtime())


def session_of(**options):
    models = {"stt": "deepgram/nova-3", "llm": "openai/gpt-4.1-mini", "tts": "cartesia/sonic-3"}
    return AgentSession(**models | options)


def serve(make_agent=Teller, *, make_session=session_of, extra=None, on_session_end=None, **start):
    """`extra(ctx, session)` runs in the entrypoint, before the session starts."""
    server = AgentServer()

    @server.rtc_session(on_session_end=on_session_end)
    async def entrypoint(ctx):
        session = make_session()
        if extra is not None:
            await extra(ctx, session)
        await session.start(make_agent(), room=ctx.room, **start)

    return server


def messages(call):
    return [item.text_content for item in call.history.items if item.type == "message"]
