"""Every site under every fault, at the default budgets, and some with `drain` given too."""

import asyncio
import contextlib
import os

import pytest

from livekit_hardened import close_report, status
from support import ends_within, other_tasks, our_logs, reached, settle
from teardown.contract import BOUND, assert_nothing_left, closes_in_time, hang_up
from teardown.sites import SITES, Phone

pytestmark = pytest.mark.usefixtures("scripted_parts")

PLAYING = 4.0  # the longest that the replies of any site play


# On stock there is no report, and a test must not fail for just that.
REPORTS = any(fix.name == "teardown" and fix.state == "active" for fix in status())


def each_site(broken=()):
    """`broken` names the sites at which every stock release fails under this fault."""
    cells = [
        pytest.param(site, id=name, marks=[pytest.mark.regression] * (name in broken))
        for name, site in SITES.items()
    ]
    return pytest.mark.parametrize("site", cells)


# Stock cancels these itself, which ends a plain hang.
CANCELLED = {"turn detector", "llm mid-stream", "tts mid-stream", "audio output", "audio input"}
RELEASES = {name for name, site in SITES.items() if site.point.endswith(".close")} - {"mcp close"}


async def arrive(faults, site):
    phone = Phone(faults, **site.options)
    await site.approach(phone)
    return phone


async def close(phone, site):
    work = site.is_work and "LIVEKIT_HARDENED_DRAIN_TIMEOUT" not in os.environ
    await closes_in_time(phone.session, drain=site.drain, playing=PLAYING * site.drain, work=work)
    await reached(phone.faults, site.point)
    await start_has_ended(phone)
    assert len(phone.closes) == phone.has_started


async def start_has_ended(phone):
    if phone.starting:
        with contextlib.suppress(RuntimeError):
            await ends_within(0.1, phone.starting)


def assert_only_the_faulty_is_open(phone, site):
    inside = {"inner", "sibling"} if site.point == "session_tools.close" else set()
    assert set(phone.left_open) <= {site.point.split(".")[0], *inside}


def assert_no_tasks_but(uncancellable, phone, site):
    if not (site.has_tasks and phone.left_open):
        assert len(other_tasks()) <= uncancellable, other_tasks()


async def retry_finishes(phone, site):
    """Once the fault has lifted, another aclose() finishes the rest and repeats nothing."""
    faults = phone.faults
    others = [f"{name}.close" for name in faults.closed - (faults.opened - faults.closed)]
    visits = {point: faults.visits(point) for point in others if point != site.point}
    faults.recover()
    await settle()
    await ends_within(BOUND, phone.session.aclose())
    await assert_nothing_left(phone)
    assert {point: faults.visits(point) for point in visits} == visits
    assert not REPORTS or close_report(phone.session).complete


def assert_blamed(phone, site, caplog):
    report = close_report(phone.session)
    if REPORTS and report.forced:
        steps = [step for step in report.steps if site.blamed in step.name and step.location]
        assert steps, report
        *earlier, warning = (record.getMessage() for record in our_logs(caplog))
        assert site.blamed in warning
        assert all("is still running" in message for message in earlier)
        assert len(set(earlier)) == len(earlier) <= 2 * site.is_work  # a toolset, and one in it


async def assert_closes_around(faults, site, caplog, *, tasks_left):
    phone = await arrive(faults, site)
    await close(phone, site)
    await settle(0.01)
    assert_only_the_faulty_is_open(phone, site)
    assert_no_tasks_but(tasks_left, phone, site)
    assert_blamed(phone, site, caplog)
    return phone


@each_site(set(SITES) - CANCELLED)
async def test_hangs(faults, site, caplog, either_budget):
    faults.hang(site.point)
    phone = await assert_closes_around(faults, site, caplog, tasks_left=0)
    await retry_finishes(phone, site)


@each_site(set(SITES) - {"turn detector"})
async def test_swallows_cancellation(faults, site, caplog, either_budget):
    faults.swallow_cancellation(site.point, times=1)
    phone = await assert_closes_around(faults, site, caplog, tasks_left=1)
    if REPORTS:
        stuck = [step for step in close_report(phone.session).steps if step.outcome == "stuck"]
        assert bool(stuck) == bool(other_tasks())

    await ends_within(BOUND, phone.session.aclose())
    await retry_finishes(phone, site)


@each_site(RELEASES)
async def test_raises_once(faults, site):
    async def raise_while_closing():
        if site.in_call:
            await settle()
        raise ValueError("scripted")

    faults.call(site.point, raise_while_closing, times=1)
    phone = await arrive(faults, site)
    try:
        with contextlib.suppress(ValueError) if phone.starting else contextlib.nullcontext():
            await close(phone, site)
    except ValueError as error:
        raise AssertionError("aclose() raised") from error
    assert_only_the_faulty_is_open(phone, site)
    await retry_finishes(phone, site)


@each_site({"on_enter", "stt close", "vad close", "agent toolset", "realtime close"})
async def test_caller_is_cancelled_and_calls_again(faults, site):
    faults.delay(site.point, 4, times=1)
    phone = await arrive(faults, site)
    first = asyncio.create_task(hang_up(phone.session, drain=site.drain))
    await reached(faults, site.point)
    await settle(0.5)
    first.cancel()
    await ends_within(0.001, asyncio.wait([first]))
    await close(phone, site)
    await assert_nothing_left(phone)


@each_site()
async def test_two_closes_at_once(faults, site):
    faults.delay(site.point, 4, times=1)
    phone = await arrive(faults, site)

    async def close_and_count():
        await close(phone, site)
        return len(phone.closes)

    assert await asyncio.gather(close_and_count(), close_and_count()) == [1, 1]
    await assert_nothing_left(phone)


@each_site({name for name, site in SITES.items() if not site.in_call})
async def test_site_awaits_aclose(faults, site):
    phone = Phone(faults, **site.options)
    faults.call(site.point, phone.session.aclose, times=1)
    await site.approach(phone)
    await close(phone, site)
    await assert_nothing_left(phone)
    # start() waits for the MCP client through a bare future, so only the budget ends that wait.
    assert not REPORTS or close_report(phone.session).degraded == (site.point == "mcp.setup")


@pytest.mark.parametrize("site", [pytest.param(s, id=n) for n, s in SITES.items() if s.is_work])
async def test_work_that_outlasts_drain_is_waited_for(faults, site):
    async def work():
        await settle(80)
        closes_then.append(len(phone.closes))

    closes_then, phone = [], Phone(faults, **site.options)
    faults.call(site.point, work, times=1)
    await site.approach(phone)
    await close(phone, site)
    await assert_nothing_left(phone)
    # Upstream itself cancels a turn's hook when it closes.
    assert closes_then == [0] or site.point == "agent.on_user_turn_completed"
    assert not (REPORTS and close_report(phone.session).degraded)


@each_site()
async def test_slow_but_healthy(faults, site, caplog):
    faults.delay(site.point, 4, times=1)
    phone = await arrive(faults, site)
    await close(phone, site)
    await assert_nothing_left(phone)
    assert our_logs(caplog) == []
    assert not (REPORTS and close_report(phone.session).degraded)
