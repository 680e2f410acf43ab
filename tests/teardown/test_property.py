"""Several faults at once, and a close at any moment of a call or of its restart."""

import asyncio
import contextlib
import os
import random
from collections import Counter

import pytest

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import ends_within, now, other_tasks, settle
from teardown.contract import hang_up
from teardown.sites import SITES, Caller, CustomNodes, Phone, Scripted, calls

POINTS = sorted({site.point for site in SITES.values()} | {"next.on_exit", "next_tools.close"})
NAMES = ("agent", "task", "next")
MOVES = [
    *(Phone.reply, Phone.speak, Phone.goodbye, Phone.hand_off, Phone.delegate),
    *map(calls, ("look_up", "search", "in_background")),
]


def script(rng, faults, session):
    for point in rng.sample(POINTS, rng.randint(1, 8)):
        times = rng.choice([1, None])
        rng.choice(
            [
                lambda point, times: faults.hang(point, times=times),
                lambda point, times: faults.swallow_cancellation(point, times=times),
                lambda point, times: faults.fail(point, ValueError("scripted"), times=times),
                lambda point, times: faults.delay(point, rng.uniform(0, 12), times=1),
                lambda point, times: faults.call(point, session.aclose, times=times),
            ]
        )(point, times)


async def a_moment(rng):
    if rng.random() < 0.5:
        await settle(rng.uniform(0, 3))
    for _ in range(rng.randrange(12)):
        await asyncio.sleep(0)


async def one_call(rng, phone):
    await phone.begin_start()
    await asyncio.sleep(0)
    await a_moment(rng)
    for move in rng.choices(MOVES, k=rng.randrange(4)):
        if phone.starting.done():
            with contextlib.suppress(
                RuntimeError, AttributeError
            ):  # a fault has closed the session already
                await move(phone)
            await a_moment(rng)
    if rng.random() < 0.1:
        phone.starting.cancel()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "150"))))
async def test_the_contract_holds(faults, seed, monkeypatch):
    rng = random.Random(seed)
    phone = Phone(
        faults,
        agent=rng.choice([Caller, CustomNodes]),
        realtime=rng.random() < 0.3,
        turn_detector=rng.random() < 0.3,
    )
    session = phone.session
    budget = rng.choice([TeardownBudget(), TeardownBudget(2, 1), TeardownBudget(0, 0.2)])
    set_teardown_budget(session, budget)
    exits, handed_off = [], set()
    monkeypatch.setattr(Scripted, "exited", lambda agent: exits.append(agent))
    speaker, microphone = session.output.audio, session.input.audio

    for _ in range(rng.choice([1, 1, 2])):
        closes_before = len(phone.closes)
        exits.clear()
        session.output.audio, session.input.audio = speaker, microphone
        script(rng, faults, session)
        await one_call(rng, phone)
        handed_off |= {f"{n}_tools" for n in NAMES if faults.visits(f"{n}_tools.close")}
        drain, played = rng.random() < 0.4, speaker.played
        callers = [asyncio.create_task(hang_up(session, drain=drain)) for _ in range(2)]
        began = now()
        asyncio.get_running_loop().call_later(rng.uniform(0, 3), callers.pop().cancel)
        await ends_within(130, *callers)
        credit = drain * (speaker.played - played)
        assert now() - began <= budget.finish + budget.close + 0.5 + credit
        await ends_within(0.01, asyncio.gather(phone.starting, return_exceptions=True))
        assert len(phone.closes) == closes_before + phone.has_started

        faults.recover()
        await settle(15)
        await session.aclose()
        await settle(0.01)
        assert close_report(session).complete, close_report(session)
        assert len(phone.closes) == closes_before + phone.has_started
        # A toolset that failed to close at a handoff is the application's to deal with.
        assert set(phone.left_open) <= handed_off, close_report(session)
        assert other_tasks() == set()
        assert max(Counter(exits).values(), default=0) <= 1
