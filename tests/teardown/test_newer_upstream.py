"""The waits and tasks that livekit-agents 1.9.0 added to a close."""

import asyncio
import logging

import pytest
from livekit.agents import get_job_context
from livekit.plugins import faults as fakes
from livekit.plugins.faults.realtime import RealtimeSession

from livekit_hardened import close_report
from support import before, other_tasks, our_logs, reached, settle
from teardown.contract import closes_in_time
from teardown.parts import job_context
from teardown.sites import Caller, Phone

pytestmark = pytest.mark.skipif(before("1.9.0"), reason="added in 1.9.0")
regression = pytest.mark.regression


async def test_a_forced_close_leaves_the_host_to_the_job(faults, scripted_parts):
    phone = Phone(faults)

    async def start():
        phone.session.output.transcription = phone.session.output.audio = None
        context = get_job_context()
        context._connected = True  # there is no server to connect to
        await phone.session.start(phone.agent, room=context.room, record=False)

    await job_context().run(asyncio.create_task, start())
    faults.swallow_cancellation("track.close")
    faults.swallow_cancellation("agent.on_exit")
    await closes_in_time(phone.session, work=True)
    assert close_report(phone.session).forced
    assert "host" in faults.still_open
    assert faults.visits("host.close") == 0


class ClosesApart(RealtimeSession):
    """As a duplex model's session does: it is released at once, and its socket closes later."""

    async def _release_and_close(self):
        return asyncio.create_task(RealtimeSession.aclose(self))

    async def aclose(self):
        await (await self._release_and_close())


class Duplex(fakes.RealtimeModel):
    def session(self, **_):
        return ClosesApart(self)


async def duplex_call(faults):
    phone = Phone(faults)
    await phone.session.start(Caller(faults, llm=Duplex(faults)))
    return phone


@pytest.mark.parametrize("hand_off", [False, True])
async def test_a_realtime_session_that_closes_apart_is_closed_once(faults, caplog, hand_off):
    phone = await duplex_call(faults)
    faults.delay("realtime.close", 8)
    if hand_off:
        await phone.hand_off()
        await reached(faults, "next.on_enter")
    await closes_in_time(phone.session)
    assert (faults.visits("realtime.close"), faults.still_open) == (1, [])
    assert our_logs(caplog) == []


@regression
async def test_a_realtime_session_that_never_finishes_closing_is_named(faults, caplog):
    phone = await duplex_call(faults)
    faults.hang("realtime.close")
    await closes_in_time(phone.session)
    await settle(0.01)
    assert (len(phone.closes), faults.still_open, other_tasks()) == (1, ["realtime"], set())
    assert "realtime session: cancelled" in our_logs(caplog, logging.WARNING)[0].getMessage()


@regression
async def test_amds_own_transcriber_that_hangs_on_close_is_ended_and_named(faults, caplog):
    phone = Phone(faults)
    await phone.start()
    await phone.detect_machines()
    await settle()
    phone.session.input.audio.say("")
    await reached(faults, "amd_stt.frame")
    faults.hang("amd_stt.close")
    await closes_in_time(phone.session)
    await settle(0.01)
    assert (len(phone.closes), faults.still_open, other_tasks()) == (1, ["amd_stt"], set())
    assert "amd_stt stream" in our_logs(caplog, logging.WARNING)[0].getMessage()
