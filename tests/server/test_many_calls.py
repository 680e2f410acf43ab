"""Call after call through one worker: make test-server CALLS=200 ARGS="-k many_calls -s"."""

import asyncio
import itertools
import os
import time
from collections import Counter

import psutil
import pytest

from room import test_call, test_hang_up, test_job_end, test_outage
from room.call import PATIENCE
from worker.cloud import until

CALLS = int(os.environ.get("CALLS") or 0)
CALLS_AT_ONCE = 5
WARM_UP = 20  # calls that may grow the worker's caches and pools
BYTES_PER_CALL = 20_000  # that it may grow by after those
TEST_TIMEOUT = 300 + 20 * CALLS

pytestmark = [pytest.mark.fixes_on, pytest.mark.skipif(not CALLS, reason="set CALLS=200")]

HEALTHY = test_call.test_a_healthy_call_is_heard_transcribed_and_recorded
FAULTY = [
    test_hang_up.test_during_a_stuck_tool,
    test_job_end.test_the_room_is_deleted_during_a_stuck_tool,
    test_job_end.test_the_agent_is_removed_during_a_stuck_tool,
    test_job_end.test_the_room_times_out_during_a_stuck_tool,
    test_job_end.test_a_callback_raises,
    test_job_end.test_a_tool_disconnects_from_the_room,
    lambda stage: test_outage.test_without_a_plan_the_caller_hears_nothing(stage, "llm"),
    lambda stage: test_outage.test_without_a_plan_the_caller_hears_nothing(stage, "tts"),
]


def scenarios():
    """Every third has a fault."""
    for faulty in itertools.cycle(FAULTY):
        yield from (HEALTHY, faulty, HEALTHY)


async def hold_calls(stage, worker, queue):
    """Each scenario checks its own call. Returns the errors, so that one does not hide the rest."""
    errors = []

    async def line():
        for scenario in queue:
            try:
                async with stage.scene(worker) as scene:
                    await scenario(scene)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*(line() for _ in range(CALLS_AT_ONCE)))
    return errors


async def at_rest(worker):
    """What the worker holds once its rooms have timed out, and its idle process is ready."""
    deadline = time.monotonic() + PATIENCE
    while await worker.open_rooms() and time.monotonic() < deadline:
        await asyncio.sleep(1)
    await until(worker.has_spare_process, PATIENCE)
    process = psutil.Process(worker.worker.pid)
    return {
        "rooms": len(await worker.open_rooms()),
        "processes": len(process.children(recursive=True)),
        "descriptors": process.num_fds(),
        "memory": process.memory_info().rss,
    }


async def test_many_calls_deliver_once_and_leave_nothing(stage):
    if CALLS < 3 * WARM_UP:
        raise ValueError(f"a leak needs CALLS={3 * WARM_UP} or more to show")
    worker, queue, began = await stage.start_worker(), scenarios(), time.monotonic()
    errors = await hold_calls(stage, worker, itertools.islice(queue, WARM_UP))
    warm = await at_rest(worker)
    errors += await hold_calls(stage, worker, itertools.islice(queue, CALLS - WARM_UP))
    after = await at_rest(worker)

    delivered = Counter()
    for call in worker.calls:
        delivered.update(what for what, count in call.deliveries.items() if count == 1)
    print(f"\n{CALLS} calls in {time.monotonic() - began:.0f} s; exactly once: {dict(delivered)}")
    print(f"after {WARM_UP} calls: {warm}\nafter {CALLS} calls: {after}")

    assert not errors, "\n\n".join(repr(error)[:500] for error in errors)
    assert list(delivered.values()) == [CALLS] * len(worker.calls[0].deliveries)
    assert '"message": "internal error' not in worker.log
    assert after["rooms"] == 0
    assert after["processes"] <= warm["processes"]
    assert after["descriptors"] <= warm["descriptors"]
    assert after["memory"] - warm["memory"] < BYTES_PER_CALL * (CALLS - WARM_UP)
