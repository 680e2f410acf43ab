"""Closing a session that never started releases what `start()` opened, and does nothing else."""

import asyncio

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentSession, llm
from livekit.agents.voice.room_io import RoomOptions
from livekit.plugins import faults as fakes
from livekit.plugins.faults import offline_session

from support import ends_within, now, other_tasks, reached, settle
from teardown.contract import closes_in_time
from teardown.sites import Caller, Phone

regression = pytest.mark.regression


async def failed(faults, start=Phone.start):
    phone = Phone(faults, realtime=True)
    faults.fail("realtime.update", ValueError("scripted"), times=1)
    with pytest.raises(ValueError, match="scripted"):
        await start(phone)
    return phone


async def test_there_is_no_close_event_and_the_applications_audio_stays(faults):
    phone = await failed(faults)
    microphone, speaker = phone.session.input.audio, phone.session.output.audio
    await phone.session.aclose()
    assert phone.closes == []
    assert (phone.session.input.audio, phone.session.output.audio) == (microphone, speaker)
    assert faults.visits("audio_output.detach") == faults.visits("audio_input.detach") == 0

    await phone.session.start(Caller(faults, "next"))
    await phone.session.generate_reply(user_input="hello")
    assert speaker.played > 0
    await phone.session.aclose()
    assert len(phone.closes) == 1


@regression
@pytest.mark.parametrize("fault", ["cancelled", "failed"])
async def test_what_it_opened_is_released(faults, fault):
    phone = Phone(faults, realtime=True)
    if fault == "cancelled":
        faults.hang(point := "agent_tools.setup")
    else:
        faults.fail(point := "realtime.update", ValueError())
    await phone.begin_start()
    await reached(faults, point)
    phone.starting.cancel()
    await asyncio.gather(phone.starting, return_exceptions=True)

    began = now()
    await closes_in_time(phone.session)
    await settle(0.01)
    assert (phone.closes, phone.left_open, other_tasks()) == ([], [], set())
    assert now() - began < 1
    assert faults.visits("agent.on_exit") == 0


@regression
async def test_a_start_cancelled_during_set_up_leaks_no_room_or_mcp(faults, scripted_parts):
    phone = Phone(faults)
    await phone.connect_mcp()
    faults.hang("agent_tools.setup")
    phone.starting = asyncio.create_task(phone.start_in_a_room())
    await reached(faults, "agent_tools.setup")
    await settle()
    assert {"mcp", "track", "session_tools"} <= set(faults.still_open)
    phone.starting.cancel()
    await closes_in_time(phone.session)
    await settle(0.01)
    assert (phone.closes, phone.left_open, other_tasks()) == ([], [], set())


async def test_a_second_start_in_the_room_has_an_output_that_is_open(faults, scripted_parts):
    phone = await failed(faults, Phone.start_in_a_room)
    await phone.session.aclose()
    await phone.session.start(Caller(faults, "next"), room=rtc.Room())
    assert phone.session.output.audio is not None
    assert faults.still_open.count("track") == 1


async def test_an_agent_that_had_entered_does_not_exit(faults, scripted_parts, monkeypatch):
    async def refuse(self):
        await reached(faults, "agent.on_enter")
        raise ValueError("scripted")

    monkeypatch.setattr("livekit.agents.voice.remote_session.SessionHost.start", refuse)
    phone = Phone(faults)
    with pytest.raises(ValueError, match="scripted"):
        await phone.start_in_a_room()
    await phone.session.aclose()
    assert (phone.closes, faults.visits("agent.on_exit")) == ([], 0)


async def test_a_toolset_that_it_never_set_up_is_not_closed(faults, monkeypatch):
    phone = Phone(faults)
    monkeypatch.setattr(phone.session.llm, "prewarm", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await phone.start()
    await phone.session.aclose()
    assert faults.visits("agent_tools.close") == faults.visits("session_tools.close") == 0


async def test_a_toolset_that_a_backup_session_has_taken_over_stays_open(faults):
    phone = await failed(faults)
    backup = offline_session(faults, tools=phone.session.tools)
    await backup.start(Agent(instructions="", tools=phone.agent.tools[:1]))
    await phone.session.aclose()
    assert faults.visits("agent_tools.close") == faults.visits("session_tools.close") == 0


@regression
async def test_a_stuck_start_ends_with_an_error_and_not_a_cancellation(faults):
    phone = Phone(faults, realtime=True)
    faults.hang("realtime.update")
    await phone.begin_start()
    await reached(faults, "realtime.update")
    await closes_in_time(phone.session)
    with pytest.raises(RuntimeError, match="closed while start"):
        await ends_within(0.1, phone.starting)
    assert phone.closes == []


async def test_the_room_is_not_deleted_under_a_backup_session(faults):
    async def entrypoint(ctx):
        options = RoomOptions(delete_room_on_close=True)
        broken = offline_session(faults, llm=fakes.RealtimeModel(faults))
        broken.input.audio = broken.output.audio = None
        try:
            await broken.start(Agent(instructions=""), room=ctx.room, room_options=options)
        except ValueError:
            await broken.aclose()
        backup = AgentSession(tts=fakes.TTS(faults))
        await backup.start(Agent(instructions=""), room=ctx.room)
        await backup.say("Sorry to keep you.")

    faults.fail("realtime.update", ValueError("scripted"))
    async with fakes.Call(entrypoint, keep=[fakes.RealtimeModel]) as call:
        await call.wait(3)
        assert (call.heard, call.api_requests) == (["Sorry to keep you."], [])
    assert faults.visits("realtime.update")


async def test_a_toolset_that_a_call_under_way_uses_stays_open(faults):
    live = Phone(faults)
    await live.start()

    async def start(phone):
        phone.session.tools[:] = live.session.tools
        await phone.start()

    await (await failed(faults, start)).session.aclose()
    assert faults.visits("session_tools.close") == 0


async def test_a_client_that_a_toolset_was_given_is_not_closed(faults):
    class Bank(llm.Toolset):
        async def aclose(self):
            await faults.at("client.close")

    async def start(phone):
        phone.session.tools.append(Bank(id="bank"))
        await phone.start()

    await (await failed(faults, start)).session.aclose()
    assert faults.visits("client.close") == 0
