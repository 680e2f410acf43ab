"""`interrupt` reaches the wait that it was meant for, or none."""

import asyncio
import itertools

import pytest

from livekit_hardened.aio import internals, waiting
from support import now, settle


class Interrupted(asyncio.CancelledError):
    pass


async def waits_twice(first, second, seen):
    for awaited in (first, second):
        try:
            seen.append(await awaited)
        except asyncio.CancelledError as error:
            seen.append(type(error))


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(
    "moves",
    [m for m in itertools.product(["interrupt", "result", "turn"], repeat=3) if "interrupt" in m],
    ids="-".join,
)
async def test_in_any_order_a_later_wait_is_spared_and_no_result_is_lost(moves, again):
    loop, seen = asyncio.get_running_loop(), []
    first = loop.create_future()
    second = first if again else loop.create_future()
    task = asyncio.create_task(waits_twice(first, second, seen))
    await asyncio.sleep(0)
    answered_in_time = False
    for number, move in enumerate(moves):
        if move == "turn":
            await asyncio.sleep(0)
        elif move == "result" and not first.done():
            first.set_result("result")
            answered_in_time = "turn" not in moves[moves.index("interrupt") : number]
        elif move == "interrupt" and not seen:
            internals.interrupt(task, Interrupted())
    await settle()
    for future in (first, second):
        future.done() or future.set_result("result")
    await task
    assert seen == ["result" if answered_in_time else Interrupted, "result"]


async def test_a_cancellation_in_the_same_turn_is_not_moved_to_the_next_wait():
    seen, shared = [], asyncio.get_running_loop().create_future()
    task = asyncio.create_task(waits_twice(shared, asyncio.sleep(1, "slept"), seen))
    await asyncio.sleep(0)
    assert internals.interrupt(task, Interrupted())
    task.cancel()
    await task
    assert seen == [asyncio.CancelledError, "slept"]


async def test_stopping_frees_a_task_that_waits_for_one_that_will_not_die(faults):
    faults.swallow_cancellation("stubborn")
    stubborn = asyncio.create_task(faults.at("stubborn"))

    async def wait():
        await stubborn

    task = asyncio.create_task(wait())
    await settle()
    await waiting.stop(lambda: [] if task.done() else [task], now() + 1, unwind_until=now())
    assert (task.cancelled(), stubborn.done()) == (True, False)
