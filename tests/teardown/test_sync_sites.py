"""Sites that cannot wait, so their faults are to raise or to stay silent."""

import asyncio

import pytest

from livekit_hardened import close_report
from support import events, reached
from teardown.contract import assert_nothing_left, closes_in_time
from teardown.sites import Phone

regression = pytest.mark.regression


async def closes_without_raising(phone, **options):
    [outcome] = await asyncio.gather(
        closes_in_time(phone.session, **options), return_exceptions=True
    )
    assert outcome is None


@regression
@pytest.mark.parametrize("device", ["audio_input", "audio_output"])
async def test_on_detached_raises(faults, device):
    phone = Phone(faults)
    await phone.start()
    faults.fail(f"{device}.detach", ValueError(), times=1)
    await closes_without_raising(phone)
    assert len(phone.closes) == 1
    assert faults.still_open == [device]

    await phone.session.aclose()
    await assert_nothing_left(phone)
    assert faults.visits(f"{device}.detach") == 2


@regression
async def test_close_handler_raises_type_error(faults):
    phone = Phone(faults)
    await phone.start()
    phone.session.on("close", lambda event: len(event))
    later = events(phone.session, "close")
    await closes_without_raising(phone)
    await phone.session.aclose()
    await assert_nothing_left(phone)
    assert len(later) == 1
    [failed] = [step for step in close_report(phone.session).steps if step.outcome == "failed"]
    assert (failed.name, failed.error, failed.attempts) == ("close handlers", "TypeError", 1)


async def test_close_handler_closes_again(faults):
    phone, again = Phone(faults), []
    await phone.start()
    phone.session.on("close", lambda: again.append(asyncio.create_task(phone.session.aclose())))
    await closes_in_time(phone.session)
    await again[0]
    await assert_nothing_left(phone)


@regression
async def test_realtime_interrupt_raises(faults):
    phone = Phone(faults, realtime=True)
    await phone.start()
    await phone.playing()
    faults.fail("realtime.interrupt", ValueError())
    await closes_without_raising(phone)
    await reached(faults, "realtime.interrupt")
    await assert_nothing_left(phone)


@pytest.mark.parametrize("drain", [False, pytest.param(True, marks=regression)])
async def test_output_never_reports_playout(faults, drain):
    phone = Phone(faults)
    await phone.start()
    faults.go_silent("audio_output.playout")
    await phone.playing()
    await closes_in_time(phone.session, drain=drain, playing=2)
    await reached(faults, "audio_output.playout")
    await assert_nothing_left(phone)
    if drain:
        assert not close_report(phone.session).forced  # `lost_playout` has ended the speech


@regression
async def test_on_exit_lets_a_cancellation_escape(faults):
    phone = Phone(faults)
    await phone.start()
    faults.fail("agent.on_exit", asyncio.CancelledError())
    await closes_without_raising(phone)
    await assert_nothing_left(phone)
