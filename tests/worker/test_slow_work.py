"""Slow work at the end of a job, at the default budgets. The jobs overlap, in one worker."""

import asyncio
import contextlib
import multiprocessing
import os
import threading
from multiprocessing import connection, forkserver

import pytest
from livekit.agents import AgentServer
from livekit.plugins.faults import run

from support import before
from worker.cloud import Cloud
from worker.test_shutdown import assert_delivered, faults

regression = pytest.mark.regression
pytestmark = pytest.mark.real_time

WAYS = ("plain", "uninterruptible", "shielded", "awaited by a callback")
CHARGES = {
    f"{way}, ended by {ender}": faults(bank=30) | {"charge": way, "ends itself": ender == "itself"}
    for way in WAYS
    for ender in ("itself", "the server")
}
SCENARIOS = {
    # Longer than the 60 s without a pong after which the worker kills a job.
    "long clean-up": faults(own__task="hang", own__task__finally=70) | {"ends itself": True},
    "never returns": faults(bank="hang") | {"charge": "plain"},
    "40 s callback": faults(billing=40) | {"ends itself": True},
    "slow on_exit": faults(on_exit=40),
    "second session": {"sessions": 2, "takes notes": True},
    "unhashable providers": {"unhashable providers": True, "record": False},
    **CHARGES,
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    async def main():
        async with Cloud(tmp_path_factory.mktemp("late")).serving(executor="process") as cloud:
            jobs, ending = {}, []
            for number, (name, plan) in enumerate(SCENARIOS.items()):
                job = jobs[name] = await cloud.start_job(f"AJ_{number}_", plan)
                if not plan.get("ends itself"):
                    await job.terminate()
                ending.append(asyncio.create_task(job.ends_within(100)))
            await asyncio.wait(ending)
        return jobs

    return run(main(), timeout=600, virtual_time=False)


@pytest.mark.parametrize("name", CHARGES)
def test_a_charge_is_paid_and_reported_before_the_close(jobs, name):
    job = jobs[name]
    assert_delivered(job)
    assert (job.noted("paid"), job.status) == ([None], "JS_SUCCESS")
    assert job.noted("on_session_end")[0][-1:] == ["Paid."]
    assert 29 <= job.noted("closed at")[0] - job.noted("hung up at")[0] <= 40


@regression
def test_a_tool_that_never_returns_is_reported_as_unknown(jobs):
    assert_delivered(job := jobs["never returns"])
    assert "outcome is unknown" in job.noted("on_session_end")[0][-1]
    assert "session close was degraded: tool 'charge': cancelled" in job.log


def test_on_session_end_can_use_a_second_session(jobs):
    assert_delivered(job := jobs["second session"], closes=2)
    assert job.noted("notes") == ["Noted."]


def test_a_job_whose_telemetry_providers_cannot_be_hashed_exits_at_once(jobs):
    """Logfire's cannot."""
    job = jobs["unhashable providers"]
    assert (job.status, sorted(job.noted("flushed"))) == ("JS_SUCCESS", ["meter", "tracer"])


@pytest.mark.parametrize("name", ["40 s callback", "slow on_exit"])
def test_slow_hooks_and_callbacks_finish(jobs, name):
    assert_delivered(jobs[name])
    assert "cancelled" not in jobs[name].log


@regression
@pytest.mark.skipif(before("1.8.6"), reason="a job's last tasks are not cancelled yet")
def test_a_clean_up_may_outlast_the_workers_pings(jobs):
    job = jobs["long clean-up"]
    assert (job.noted("cleaned up"), job.status) == ([None], "JS_SUCCESS")


async def test_a_long_shutdown_process_timeout_is_honoured(tmp_path):
    async with Cloud(tmp_path).serving(executor="process", shutdown_process_timeout=30) as cloud:
        job = await cloud.start_job("AJ_patient", faults(billing=14))
        await job.terminate()
        assert await job.ends_within(60)
    assert_delivered(job)


@regression
def test_two_threads_read_one_exit_code(monkeypatch):
    """As the worker's do, when one job ends while another starts."""
    with pytest.raises(RuntimeError):  # it has no entrypoint, and so goes no further
        run(AgentServer().run())
    process = multiprocessing.get_context("forkserver").Process(target=os.getpid)
    process.start()
    connection.wait([process.sentinel])
    read, both_reading = forkserver.read_signed, threading.Barrier(2)

    def read_together(descriptor):
        with contextlib.suppress(threading.BrokenBarrierError):  # the other is waiting its turn
            both_reading.wait(1)
        return read(descriptor)

    monkeypatch.setattr(forkserver, "read_signed", read_together)
    codes = []
    threads = [threading.Thread(target=lambda: codes.append(process.exitcode)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert codes == [0, 0]
