"""An error in this package is logged and reported, and costs the call nothing."""

import asyncio
import inspect
import threading

import pytest

from livekit_hardened import close_report
from livekit_hardened.fixes.teardown import (
    activities,
    closing,
    resources,
    streams,
    timing,
    tool_results,
    work,
)
from livekit_hardened.session import call, ownership, playout, tasks
from support import ends_within, our_logs, reached, settle
from teardown.contract import BOUND, WORK_BOUND, closes_in_time
from teardown.sites import Phone, calls

pytestmark = pytest.mark.own_bug


def functions_of(owner, *, but=()):
    module = getattr(owner, "__module__", owner.__name__)
    return [
        pytest.param(owner, name, id=f"{owner.__name__.split('.')[-1]}.{name}")
        for name, member in vars(owner).items()
        if inspect.isfunction(member) and member.__module__ == module and name not in but
    ]


def plant(monkeypatch, owner, name, *, times):
    """Returns the list that fills as the planted bug is met."""
    real, met = getattr(owner, name), []

    def buggy(*args, **kwargs):
        if len(met) < times:
            met.append(name)
            raise ZeroDivisionError("planted")
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, buggy)
    return met


def assert_logged(caplog):
    errors = [record.exc_info[1] for record in our_logs(caplog) if record.exc_info]
    assert any(isinstance(error, ZeroDivisionError) for error in errors)


async def stuck(faults):
    phone = Phone(faults)
    await phone.start()
    faults.hang("agent.tool")
    await calls("look_up")(phone)
    await reached(faults, "agent.tool")
    return phone


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (activities, "stop_waiting"),
        (tasks.Tasks, "cancel_once"),
        (closing.Close, "_wait_for"),
        (closing.Close, "_release_the_rest"),
    ],
)
async def test_a_part_of_the_close_that_always_raises(faults, monkeypatch, caplog, owner, name):
    phone = await stuck(faults)
    plant(monkeypatch, owner, name, times=1000)
    await closes_in_time(phone.session, work=True)
    assert (len(phone.closes), faults.still_open) == (1, [])
    assert_logged(caplog)
    report = close_report(phone.session)
    assert report.degraded
    assert "ZeroDivisionError" in [step.error for step in report.steps]


@pytest.mark.parametrize("name", ["__init__", "begin", "_start"])
async def test_if_our_close_cannot_begin_upstreams_runs(faults, monkeypatch, caplog, name):
    phone = Phone(faults)
    await phone.start()
    plant(monkeypatch, closing.Close, name, times=1000)
    await closes_in_time(phone.session)
    await settle(2 * WORK_BOUND)
    assert (len(phone.closes), faults.still_open) == (1, [])
    assert len(our_logs(caplog)) == 1
    assert_logged(caplog)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *functions_of(
            closing.Close,
            but=(
                "__init__",
                "begin",
                "_start",
                "_main",
                "retry",
                "_cancel_again",
                "_leave_lost_work",
            ),
        ),
        *functions_of(work.Work, but=("speech_is_due",)),
        *functions_of(tool_results.RunningTool, but=("_withdraw_final",)),
        *functions_of(
            timing.Timing, but=("__init__", "start_drain", "_look", "_is_at_work", "_end_replies")
        ),
        *functions_of(tasks.Tasks, but=("__init__", "adopt", "disown", "prune", "cut")),
        *functions_of(
            call.Call,
            but=(
                "__init__",
                "begin_close",
                "note_activity",
                "note_own_error",
                "guard",
                "wait_for_close",
                "hurry",
                "end_close",
                "open_activities",
            ),
        ),
        *functions_of(
            activities,
            but=(
                "plan",
                "agent_of",
                "finish",
            ),
        ),
        *functions_of(
            resources,
            but=(
                "plan",
                "detach_io",
                "note_toolsets_in_use",
                "note_own_io",
                "watch_devices",
                "watch_activity",
            ),
        ),
    ],
)
async def test_any_function_of_a_forced_close_that_raises_once(
    faults, monkeypatch, caplog, owner, name
):
    phone = await stuck(faults)
    met = plant(monkeypatch, owner, name, times=1)
    await closes_in_time(phone.session, work=True)
    assert len(phone.closes) == 1
    await settle(0.01)
    assert met == [name]
    await ends_within(BOUND, phone.session.aclose())
    assert faults.still_open == []
    assert_logged(caplog)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ownership, "_owner"),
        (call.Call, "note_activity"),
        (playout.Playout, "accept"),
        (streams, "watch_owned"),
        (resources, "_watch"),
    ],
)
async def test_bookkeeping_that_always_raises_leaves_a_healthy_call_whole(
    faults, monkeypatch, caplog, owner, name
):
    met = plant(monkeypatch, owner, name, times=10_000)
    phone = Phone(faults)
    await phone.start()
    await phone.hand_off()
    await settle()
    await phone.speak()
    await settle(10)
    assert phone.session.output.audio.played == pytest.approx(2, abs=0.1)
    await ends_within(3, phone.session.aclose())
    assert met
    assert (len(phone.closes), faults.still_open) == (1, [])
    assert_logged(caplog)


async def test_the_report_can_be_read_from_another_thread_at_any_moment(faults):
    phone, reports = await stuck(faults), []

    def read_from_a_thread():
        thread = threading.Thread(target=lambda: reports.append(close_report(phone.session)))
        thread.start()
        thread.join()

    faults.delay("agent_tools.close", 1)
    closing_task, reads = asyncio.create_task(phone.session.aclose()), 0
    await asyncio.sleep(0)
    while not closing_task.done():
        read_from_a_thread()
        reads += 1
        await asyncio.sleep(0.25 * (reads % 2))
    assert len(reports) == reads > 50
    assert (reports[0].finished, reports[0].forced, reports[-1].forced) == (False, False, True)
