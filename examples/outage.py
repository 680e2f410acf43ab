"""A phone agent with an outage plan, which stores each call's report beside upstream's.

Set LIVEKIT_URL, LIVEKIT_API_KEY and LIVEKIT_API_SECRET, and run `python examples/outage.py dev`.
FRONT_DESK is the number that takes the calls that the agent cannot, and REPORTS a directory.
"""

import asyncio
import json
import os
from pathlib import Path

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, cli

from livekit_hardened import OutagePlan, call_report, set_outage_plan

# At module level, a bad plan stops the worker from starting.
PLAN = OutagePlan(
    hold="One moment, please.",
    apology="Sorry, I am having technical trouble.",
    transfer_to=os.getenv("FRONT_DESK"),
)
server = AgentServer()


async def on_session_end(ctx: JobContext) -> None:
    report = call_report(ctx.primary_session)
    if report.in_outage or (report.close and report.close.reason == "error"):
        ctx.tagger.fail("outage")
    else:
        ctx.tagger.success()
    if report.unanswered_turns:
        ctx.tagger.add("unanswered_turns")

    both = {"session": ctx.make_session_report().to_dict(), "call": report.to_json()}
    path = Path(os.getenv("REPORTS", ".")) / f"{ctx.job.id}.json"
    await asyncio.to_thread(path.write_text, json.dumps(both))


@server.rtc_session(on_session_end=on_session_end)
async def entrypoint(ctx: JobContext) -> None:
    session: AgentSession[None] = AgentSession(
        stt="deepgram/nova-3", llm="openai/gpt-4.1-mini", tts="cartesia/sonic-3"
    )
    set_outage_plan(session, PLAN)
    await session.start(Agent(instructions="You answer a restaurant's phone."), room=ctx.room)
    session.say("Good evening.")


if __name__ == "__main__":
    cli.run_app(server)
