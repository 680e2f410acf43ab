"""Jobs ending in a real worker process. The scenarios of one executor share a worker."""

import asyncio
import inspect
import os

import psutil
import pytest
from livekit.agents.ipc import proc_client
from livekit.plugins.faults import run

from support import before
from worker.cloud import Cloud, until

regression = pytest.mark.regression
pytestmark = pytest.mark.real_time

STOCK = os.environ.get("LIVEKIT_HARDENED_DISABLE") == "all"
SHORT_BUDGETS = {"LIVEKIT_HARDENED_DRAIN_TIMEOUT": "2", "LIVEKIT_HARDENED_CLOSE_TIMEOUT": "2"}
OPTIONS = {"shutdown_process_timeout": 8, "session_end_timeout": 12}
PATIENCE = 40  # for the slowest scenario on a busy machine; below upstream's 60 s guard


def faults(**points):
    return {"faults": {point.replace("__", " "): fault for point, fault in points.items()}}


SCENARIOS = {
    "healthy": {},
    "slow": faults(on_exit=0.5, on_session_end=10, billing=4),
    "slow_callback_unasked": faults(billing=14) | {"ends itself": True},
    "slow_clean_up": faults(own__task="hang", own__task__finally=7) | {"ends itself": True},
    "on_exit_hangs": faults(on_exit="hang"),
    "on_exit_hangs_twice": faults(on_exit="hang", on_exit__finally="hang"),
    "on_exit_will_not_die": faults(on_exit="swallow_cancellation"),
    "detach_raises": {"faults": {"audio_output.detach": "fail"}},
    "handler_raises": {"bad close handler": True},
    "two_sessions": faults(on_exit="swallow_cancellation") | {"sessions": 2},
    "repeated_aclose": faults(on_exit="swallow_cancellation") | {"close again": True},
    "recorder_hangs": faults(recorder="swallow_cancellation"),
    "room_raises": faults(room="fail"),
    "entry_will_not_die": faults(entrypoint="swallow_cancellation"),
    "own_task_will_not_die": faults(own__task="swallow_cancellation") | {"ends itself": True},
    "callback_raises": faults(billing="fail", webhook=1),
    "callback_cancelled": faults(billing="cancelled", webhook=1),
    "callback_hangs": faults(billing="hang"),
    "callback_will_not_die": faults(billing="swallow_cancellation"),
    "callback_hangs_unasked": faults(billing="hang") | {"ends itself": True},
    "session_end_will_not_die": faults(on_session_end="swallow_cancellation"),
    "session_end_cancelled": faults(on_session_end="cancelled"),
    "callback_takes_it_all": faults(billing=7.5),
    "entry_raises": faults(entrypoint="fail") | {"ends itself": False},
}
if not before("1.9.0"):
    SCENARIOS["host_hangs"] = faults(host="hang") | {"host": True}
# These change the whole process, so they need one of their own.
PROCESS_ONLY = {
    "upload_and_bad_callback": faults(billing="fail", webhook="upload in a thread"),
    "thread_blocks": faults(on_exit="block a thread"),
    "own_tracer": faults(on_exit="hang", billing="hang") | {"own tracer": True, "record": False},
}


@pytest.fixture(scope="module", params=["process", "thread"])
def ended(request, tmp_path_factory):
    """Every scenario's job, once it has been ended and its worker stopped."""
    scenarios = SCENARIOS | (PROCESS_ONLY if request.param == "process" else {})

    async def main():
        cloud = Cloud(tmp_path_factory.mktemp(request.param))
        async with cloud.serving(SHORT_BUDGETS, executor=request.param, **OPTIONS):
            jobs, ending = {}, []
            for name, plan in scenarios.items():
                job = jobs[name] = await cloud.start_job(f"AJ_{name}_", plan)
                if "ends itself" not in plan:
                    await job.terminate()
                ending.append(asyncio.create_task(job.ends_within(PATIENCE)))
            await asyncio.wait(ending)
            cloud.stopped = await cloud.stops_within(5 if STOCK else 20)
            pids = [pid for job in jobs.values() for pid in job.noted("pid")]
            cloud.survivors = list(filter(psutil.pid_exists, pids))
        cloud.jobs = jobs
        return cloud

    return run(main(), timeout=600, virtual_time=False)


def assert_delivered(job, *, closes=1, but=()):
    delivered = {what: len(job.noted(what)) for what in ("on_session_end", "billing", "webhook")}
    delivered |= {"close": len(job.noted("close")), "report": job.reports, "outcome": job.outcomes}
    expected = dict.fromkeys(delivered, 1) | {"close": closes} | dict.fromkeys(but, 0)
    assert delivered == expected, job.log
    assert "killing process" not in job.log


def job_named(ended, name):
    return ended.jobs.get(name) or pytest.skip("needs a process of its own")


def test_the_fixes_are_active_in_the_job_and_logged_by_the_worker(ended):
    [states] = ended.jobs["healthy"].noted("fixes")
    assert states["job"] == states["teardown"] == "active"
    [line] = [line for line in ended.log.splitlines() if "livekit-agents-hardened on" in line]
    assert "livekit-agents 1." in line
    assert "active: event_emitter, tagger" in line


@pytest.mark.parametrize(
    "name", ["healthy", "slow", "slow_callback_unasked", "callback_takes_it_all"]
)
def test_a_healthy_job_is_left_alone(ended, name):
    job = ended.jobs[name]
    assert_delivered(job)
    assert job.status == "JS_SUCCESS"
    assert "livekit.agents.hardened" not in job.log


def test_a_thread_finishes_although_a_callback_has_failed(ended):
    assert job_named(ended, "upload_and_bad_callback").noted("uploaded")


def test_a_tasks_slow_clean_up_finishes(ended):
    job = ended.jobs["slow_clean_up"]
    assert_delivered(job)
    cancels_last_tasks = "all_tasks" in inspect.getsource(proc_client._ProcClient.run)
    assert len(job.noted("cleaned up")) == cancels_last_tasks


@regression(until="1.8.0")
@pytest.mark.parametrize("ended", ["thread"], indirect=True)
def test_jobs_that_overlap_in_threads_each_export_one_outcome(ended):
    assert [ended.jobs[name].outcomes for name in ("healthy", "slow")] == [1, 1]


@regression
def test_the_close_reason_is_the_jobs(ended):
    assert ended.jobs["healthy"].noted("close") == ["job_shutdown"]


@regression
@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("on_exit_hangs", "Clerk.on_exit: cancelled"),
        ("on_exit_hangs_twice", "Clerk.on_exit: cancelled"),
        ("on_exit_will_not_die", "Clerk.on_exit: stuck"),
        ("detach_raises", "AudioOutput.on_detached: failed"),
        ("handler_raises", "close handlers: failed"),
        ("recorder_hangs", "RecorderIO.aclose: stuck"),
        ("room_raises", "room disconnect failed"),
        ("entry_will_not_die", "entrypoint did not end when cancelled"),
        ("thread_blocks", "Clerk.on_exit: cancelled"),
    ],
)
def test_everything_is_delivered_and_the_cause_is_logged(ended, name, logged):
    job = job_named(ended, name)
    assert_delivered(job)
    assert job.status == "JS_SUCCESS"
    assert logged in job.log


@regression
@pytest.mark.skipif(before("1.9.0"), reason="the job has no session host yet")
def test_the_jobs_session_host_cannot_hold_the_callbacks_up(ended):
    assert_delivered(job := ended.jobs["host_hangs"])
    assert "session host ran out of time" in job.log


@regression
def test_every_session_of_a_job_closes(ended):
    assert_delivered(ended.jobs["two_sessions"], closes=2)


@regression
def test_repeated_closes_do_not_add_up(ended):
    job = ended.jobs["repeated_aclose"]
    assert_delivered(job)
    assert job.noted("closed again")


def test_an_applications_task_that_will_not_die_does_not_keep_the_job(ended):
    job = ended.jobs["own_task_will_not_die"]
    assert_delivered(job)
    assert job.status == "JS_SUCCESS"


@regression
@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("callback_raises", "billing failed"),
        ("callback_cancelled", ""),
        ("callback_hangs", "billing ran out of time, at "),
        ("callback_will_not_die", "billing did not end when cancelled, at "),
        ("callback_hangs_unasked", "billing ran out of time, at "),
    ],
)
def test_one_bad_callback_costs_nothing_else(ended, name, logged):
    job = ended.jobs[name]
    assert_delivered(job, but=["billing"])
    assert job.status == "JS_SUCCESS"
    assert logged in job.log


@regression
@pytest.mark.parametrize("name", ["session_end_will_not_die", "session_end_cancelled"])
def test_a_bad_on_session_end_costs_nothing_else(ended, name):
    assert_delivered(ended.jobs[name], but=["on_session_end"])


@regression(until="1.9.0")
def test_a_crashed_entrypoint_fails_the_job(ended):
    job = ended.jobs["entry_raises"]
    assert_delivered(job)
    assert job.status == "JS_FAILED"


@regression
def test_the_worker_and_every_job_process_exit(ended):
    assert (ended.stopped, ended.survivors) == (True, [])


@pytest.mark.parametrize("provider", ["cloud", "own"])
def test_degraded_steps_are_exported_before_the_exit(ended, provider):
    job_named(ended, "own_tracer" if provider == "own" else "healthy")
    steps = set(ended.spans[provider])
    assert {"Clerk.on_exit", "shutdown callback entrypoint.<locals>.billing"} <= steps


@regression
@pytest.mark.parametrize("executor", ["process", "thread"])
async def test_a_short_drain_timeout_forces_the_close_early(tmp_path, executor):
    """At the default budgets, which would run past the worker's patience."""
    async with Cloud(tmp_path).serving(executor=executor, drain_timeout=2) as cloud:
        plans = [faults(on_exit="hang"), faults(on_exit="swallow_cancellation", entrypoint="hang")]
        jobs = [await cloud.start_job(f"AJ_{n}_", plan) for n, plan in enumerate(plans)]
        for job in jobs:
            await job.terminate()
        await until(lambda: jobs[0].noted("on_exit"), 10)
        assert await cloud.stops_within(19), "the 20 s drain budget was not cut short"
    for job in jobs:
        assert_delivered(job)
