"""An entrypoint gets upstream's real job, a room and a server."""

import asyncio
import os

import pytest
from livekit import api, rtc
from livekit.agents import (
    AgentServer,
    BackgroundAudioPlayer,
    BuiltinAudioClip,
    JobContext,
    WorkerOptions,
    function_tool,
    get_job_context,
    room_io,
)
from livekit.agents.beta.workflows import WarmTransferTask
from livekit.plugins.faults import Call, ToolCall

from driver.apps import CHARGE, Teller, serve, session_of

pytestmark = pytest.mark.asyncio


async def test_slow_work_then_the_report_then_the_callbacks():
    order = []

    async def on_session_end(ctx):
        order.append(ctx.make_session_report().chat_history.items[-1].output)
        ctx.tagger.success()

    async def extra(ctx, session):
        async def slow(reason):
            await asyncio.sleep(1)
            order.append(reason)

        async def quick():
            order.append("quick")

        ctx.add_shutdown_callback(slow)
        ctx.add_shutdown_callback(quick)

    server = serve(lambda: Teller(order, 30), extra=extra, on_session_end=on_session_end)
    async with Call(server, allow=["slow"]) as call:
        call.hang_up_at("tool charge")
        await call.say("Pay.", CHARGE)
    assert order == [500, "Paid.", "quick", "room disconnected"]
    assert (call.outcome, call.callbacks) == ("success", ["on_session_end", "quick", "slow"])
    [problem] = call.problems
    assert problem.startswith("slow: the close ran out of drain, waiting for tool 'charge' at ")


@pytest.mark.parametrize(("limit", "is_cut"), [(10, True), (20, False)])
async def test_a_callback_that_the_worker_would_cut_off_is_lost(limit, is_cut):
    async def extra(ctx, session):
        async def bill():
            await asyncio.sleep(15)

        ctx.add_shutdown_callback(bill)

    server = serve(extra=extra)
    server.update_options(shutdown_process_timeout=limit)
    async with Call(server, allow=["lost"]) as call:
        pass
    cut = "lost: shutdown callback bill would be cut off by shutdown_process_timeout (10 s) at "
    assert [problem.startswith(cut) for problem in call.problems] == [True] * is_cut


registered = AgentServer(setup_fnc=lambda process: process.userdata.update(greeting="Hello"))


async def succeed(ctx):
    ctx.tagger.success()


@registered.rtc_session(on_session_end=succeed)
async def personal(ctx):
    caller = await ctx.wait_for_participant(kind=rtc.ParticipantKind.PARTICIPANT_KIND_SIP)
    session = session_of()
    await session.start(Teller(), room=ctx.room)
    number = caller.attributes["sip.phoneNumber"]
    await session.say(f"{ctx.proc.userdata['greeting']} {ctx.job.metadata} {number}")


@pytest.mark.parametrize("app", [registered, personal], ids=["server", "its entrypoint"])
async def test_the_job_has_its_setup_metadata_and_caller(app):
    async with Call(app, metadata="Ada", caller_attributes={"sip.phoneNumber": "+1555"}) as call:
        assert call.heard == ["Hello Ada +1555"]
    assert call.outcome == "success"


async def test_worker_options_and_a_bare_entrypoint():
    async def entrypoint(ctx):
        await session_of().start(Teller(), room=ctx.room)

    for app in (entrypoint, WorkerOptions(entrypoint_fnc=entrypoint)):
        async with Call(app) as call:
            assert await call.say("Hello.", "Good day.") == "Good day."


async def test_an_agent_that_ends_the_call():
    class Curt(Teller):
        @function_tool
        async def end(self):
            """End the call."""
            await get_job_context().delete_room()

    async with Call(serve(Curt)) as call:
        await call.say("Bye.", ToolCall("end"))
        with pytest.raises(AssertionError, match="the session has closed"):
            await call.say("Hello?")
    assert [type(request) for request in call.api_requests] == [api.DeleteRoomRequest]


async def test_an_outbound_call_with_background_audio_and_a_ui():
    async def entrypoint(ctx):
        await ctx.connect()
        await ctx.add_sip_participant(call_to="+1555", trunk_id="ST", participant_identity="ada")
        await ctx.agent.perform_rpc(destination_identity="ada", method="show", payload="")
        session = session_of()
        options = room_io.RoomOptions(participant_identity="ada", delete_room_on_close=True)
        await session.start(Teller(), room=ctx.room, room_options=options)
        player = BackgroundAudioPlayer(ambient_sound=BuiltinAudioClip.OFFICE_AMBIENCE)
        await player.start(room=ctx.room, agent_session=session)

    call = Call(entrypoint, outbound=True)
    call.faults.delay("api.CreateSIPParticipant", 20)
    async with call:
        assert await call.say("Who is this?", "Your bank.") == "Your bank."
    assert call.close_reason == "participant_disconnected"
    call.job.agent.perform_rpc.assert_awaited_once()


async def test_a_warm_transfer():
    class Support(Teller):
        @function_tool
        async def transfer(self):
            """Get a human."""
            await WarmTransferTask(sip_call_to="+1555", sip_trunk_id="ST")
            await self.session.say("You are both on.")

    human = "human-agent-sip"
    async with Call(serve(Support)) as call:
        await call.say("A human, please.", ToolCall("transfer"))
        await call.say("Yes?", "Ada wants you.", by=human)
        await call.say("Put her on.", ToolCall("connect_to_caller"), by=human)
    assert call.heard == ["You are both on."]
    assert call.heard_by(human) == ["Ada wants you.", "You are both on."]


async def test_a_caller_who_leaves_before_the_job_has_joined():
    call = Call(registered)
    call.hang_up_at("entrypoint")
    async with call:
        pass
    assert (call.callbacks, call.history.items) == (["on_session_end"], [])


async def test_everything_is_put_back(monkeypatch):
    monkeypatch.setenv("LIVEKIT_API_KEY", "real")
    classes = (rtc.Room, JobContext, room_io.RoomIO, type(Teller().charge), BackgroundAudioPlayer)
    before = dict(os.environ), [dict(vars(cls)) for cls in classes], asyncio.all_tasks()

    async def leak(ctx, session):
        ctx.proc.userdata["task"] = asyncio.create_task(asyncio.sleep(1000))

    with pytest.raises(ZeroDivisionError):
        async with Call(serve(extra=leak)):
            assert os.environ["LIVEKIT_API_KEY"] != "real"
            raise ZeroDivisionError
    assert (dict(os.environ), [dict(vars(cls)) for cls in classes], asyncio.all_tasks()) == before
    assert get_job_context(required=False) is None
