"""program.py, with an outage plan on each session."""

from livekit.agents import cli

from livekit_hardened import OutagePlan, call_report, set_outage_plan
from room import program
from room.harness import note

PLAN = OutagePlan(hold="Hold on.", apology="Sorry, call again.", hold_after=1, give_up_after=6)
start = program.start


async def start_with_plan(session):
    set_outage_plan(session, PLAN)
    session.on("close", lambda _: note("plan", " ".join(call_report(session).plan_steps)))
    await start(session)


program.start = start_with_plan  # at module level, so that job processes do it too

if __name__ == "__main__":
    cli.run_app(program.server)
