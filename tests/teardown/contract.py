"""The checks that every close must pass."""

import asyncio

from livekit_hardened import TeardownBudget, close_report
from support import ends_within, other_tasks, settle

DEFAULT = TeardownBudget()
BOUND = DEFAULT.drain + DEFAULT.close + 0.5


async def hang_up(session, *, drain=False):
    if drain:
        session.shutdown(drain=True)
        await asyncio.sleep(0)  # so that shutdown() is the one that begins the close
    await session.aclose()


async def closes_in_time(session, *, drain=False, playing=0.0):
    await ends_within(BOUND + playing, hang_up(session, drain=drain))


async def late_work_ends(session):
    """Wait for as long as the close's late work is running, which is until `finish` at most."""
    for _ in range(int(DEFAULT.finish + 2 * DEFAULT.close)):
        steps = getattr(close_report(session), "steps", ())
        if not any(step.outcome in ("running", "stuck") for step in steps):
            return
        await settle(1)


async def assert_nothing_left(phone):
    await late_work_ends(phone.session)
    await settle(0.01)
    assert len(phone.closes) == 1
    assert phone.faults.still_open == []
    assert other_tasks() == set()
    assert_hooks_ran_once(phone.faults)


def assert_hooks_ran_once(faults):
    for name in ("agent", "task", "next"):
        assert faults.visits(f"{name}.on_exit") == faults.visits(f"{name}.on_enter") <= 1, name
