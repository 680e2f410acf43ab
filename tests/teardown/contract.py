"""The checks that every close must pass."""

import asyncio

from livekit_hardened import TeardownBudget
from support import ends_within, other_tasks, settle

DEFAULT = TeardownBudget()
BOUND = DEFAULT.drain + DEFAULT.close + 0.5
WORK_BOUND = DEFAULT.finish + DEFAULT.close + 0.5


async def hang_up(session, *, drain=False):
    if drain:
        session.shutdown(drain=True)
        await asyncio.sleep(0)  # so that shutdown() is the one that begins the close
    await session.aclose()


async def closes_in_time(session, *, drain=False, playing=0.0, work=False):
    """With `work`, the application's own is slow or stuck, and not a provider or a device."""
    await ends_within(WORK_BOUND if work else BOUND + playing, hang_up(session, drain=drain))


async def assert_nothing_left(phone):
    await settle(0.01)
    assert len(phone.closes) == phone.has_started
    assert phone.left_open == []
    assert other_tasks() == set()
    assert_hooks_ran_once(phone.faults)


def assert_hooks_ran_once(faults):
    for name in ("agent", "task", "next"):
        assert faults.visits(f"{name}.on_exit") == faults.visits(f"{name}.on_enter") <= 1, name
