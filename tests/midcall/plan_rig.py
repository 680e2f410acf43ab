"""A call with an outage plan."""

from livekit_hardened import OutagePlan, call_report, set_outage_plan
from midcall.stall_rig import Line

PLAN = OutagePlan(hold="One moment.", apology="Sorry, please call again.")


async def planned(faults, replies=(), plan=PLAN, agent=None, **options):
    call = Line(faults, replies, **options)
    set_outage_plan(call.session, plan)
    return await call.start(agent)


def steps(call):
    return list(call_report(call.session).plan_steps)
