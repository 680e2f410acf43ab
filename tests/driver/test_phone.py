"""Ringing, keys, room metadata, transfers and real hang-ups."""

import asyncio
import math

import pytest
from livekit import api
from livekit.agents import function_tool, get_job_context
from livekit.agents.beta.workflows import GetDtmfTask
from livekit.plugins.faults import Call, ToolCall

from driver.apps import SIP, Teller, serve, session_of
from livekit_hardened import OutagePlan, set_outage_plan

pytestmark = pytest.mark.asyncio


class Greeter(Teller):
    async def on_enter(self):
        self.session.say("This is your bank.")


def dialler(log, *, wait=True, **request):
    """As LiveKit's outbound example does, it starts its session and then dials."""

    async def entrypoint(ctx):
        await ctx.connect()
        ctx.room.on("participant_connected", lambda p: log.append(p.attributes["sip.callStatus"]))
        ctx.room.on("participant_attributes_changed", lambda new, _: log.extend(new.values()))
        session = session_of()
        session.on("user_state_changed", lambda e: e.new_state == "away" and log.append("away"))
        started = asyncio.create_task(session.start(Greeter(), room=ctx.room))
        dial = api.CreateSIPParticipantRequest(
            room_name=ctx.room.name,
            sip_call_to="+15550100",
            participant_identity="ada",
            wait_until_answered=wait,
            **request,
        )
        try:
            await ctx.api.sip.create_sip_participant(dial)
            log.append("dialled")
        except api.TwirpError as error:
            log.append(error.metadata["sip_status_code"])
            ctx.shutdown()
        await started

    return entrypoint


@pytest.mark.parametrize(
    ("ring", "wait", "expected"),
    [
        (0, True, ["active", "dialled"]),
        (20, True, ["dialing", "active", "dialled"]),
        (20, False, ["dialing", "dialled", "active"]),
    ],
)
async def test_the_call_begins_once_the_caller_has_answered(ring, wait, expected):
    log, clock = [], asyncio.get_running_loop()
    began = clock.time()
    async with Call(dialler(log, wait=wait), outbound=True, ring=ring, max_dead_air=1) as call:
        assert (log, call.heard) == (expected, ["This is your bank."])
        assert ring < clock.time() - began < ring + 3
        assert await call.say("Who?", "Your bank.") == "Your bank."


@pytest.mark.parametrize(
    ("phone", "dial", "code"),
    [
        ({"ring": math.inf}, {}, "408"),
        ({"ring": 10}, {"ringing_timeout": {"seconds": 5}}, "408"),
        ({"ring": 3, "answers": False}, {}, "486"),
    ],
)
async def test_a_call_that_is_not_answered(phone, dial, code):
    async with Call(dialler(log := [], **dial), outbound=True, **phone) as call:
        assert (log, call.heard, call.ending) == (["dialing", code], [], "not answered")
        with pytest.raises(AssertionError, match="cannot speak"):
            await call.say("Hello?")


async def test_an_outbound_call_can_be_swept():
    calls = await Call(dialler([]), outbound=True, ring=5).sweep(lambda call: call.say("Who?"))
    assert calls["ringing"].heard == []
    assert "answered" in calls


async def test_keys_reach_upstreams_task():
    class Asking(Teller):
        async def on_enter(self):
            result = await GetDtmfTask(num_digits=3)
            await self.session.say(f"Got {result.user_input}.")

    async with Call(serve(Asking), caller_attributes=SIP) as call:
        assert await call.press("1", expect_reply=False) == ""
        assert await call.press("2*") == "Got 1 2 *."
    assert call.dead_air[1] == pytest.approx(4, abs=0.2)  # the task waits for more keys


async def test_each_key_has_its_code_and_sender():
    async def extra(ctx, session):
        ctx.room.on("sip_dtmf_received", lambda e: keys.append((e.code, e.participant.identity)))

    keys = []
    async with Call(serve(extra=extra), allow=["unanswered"], timeout=5) as call:
        await call.press("0#D")
    assert keys == [(0, "caller"), (11, "caller"), (15, "caller")]
    assert call.problems[0].startswith("unanswered: no reply after pressing '0#D'")


async def test_room_metadata_is_there_from_the_start_and_can_change():
    async def extra(ctx, session):
        await ctx.connect()
        seen.extend([ctx.job.room.metadata, ctx.room.metadata])
        ctx.room.on("room_metadata_changed", lambda *change: seen.append(change))

    seen = []
    async with Call(serve(extra=extra), room_metadata="one") as call:
        call.set_room_metadata("two")
        request = api.UpdateRoomMetadataRequest(room=call.job.room.name, metadata="three")
        await call.job.api.room.update_room_metadata(request)
        await call.wait()
    assert seen == ["one", "one", ("one", "two"), ("two", "three")]


class Operator(Teller):
    @function_tool
    async def transfer(self):
        """Transfer, or else hang up."""
        ctx = get_job_context()
        try:
            await ctx.transfer_sip_participant("caller", "tel:+15550199")
        except (api.TwirpError, asyncio.TimeoutError):
            await ctx.delete_room()

    @function_tool
    async def remove(self):
        """Remove the caller."""
        ctx = get_job_context()
        request = api.RoomParticipantIdentity(room=ctx.room.name, identity="caller")
        await ctx.api.room.remove_participant(request)

    @function_tool
    async def leave(self):
        """Close the session, and nothing more."""
        self.session.shutdown()


@pytest.mark.parametrize(
    ("tool", "attributes", "fault", "ending"),
    [
        ("transfer", SIP, None, "transferred"),
        ("transfer", SIP, "fail", "room deleted"),
        ("transfer", SIP, "hang", "room deleted"),
        ("transfer", {}, None, "room deleted"),
        ("remove", SIP, None, "removed"),
        ("leave", SIP, None, None),
    ],
)
async def test_how_the_application_ended_the_call_is_recorded(tool, attributes, fault, ending):
    async with Call(serve(Operator), caller_attributes=attributes) as call:
        if fault:
            getattr(call.faults, fault)("api.TransferSIPParticipant")
        await call.say("A human, please.", ToolCall(tool))
        assert call.ending == ending
    assert call.ending == (ending or "caller hung up")
    assert call.transferred_to == ("tel:+15550199" if ending == "transferred" else None)


async def test_what_has_gone_is_not_found():
    async def on_session_end(ctx):
        room, rooms = ctx.room.name, ctx.api.room
        for request in (
            lambda: rooms.delete_room(api.DeleteRoomRequest(room=room)),
            lambda: rooms.remove_participant(
                api.RoomParticipantIdentity(room=room, identity="caller")
            ),
            lambda: ctx.transfer_sip_participant("caller", "tel:+15550199"),
        ):
            with pytest.raises(api.TwirpError) as info:
                await request()
            codes.append(info.value.code)

    codes = []
    async with Call(serve(on_session_end=on_session_end), caller_attributes=SIP):
        pass
    assert codes == ["not_found"] * 3


async def test_an_agent_that_removes_itself_ends_its_job_and_not_the_call():
    async with Call(serve()) as call:
        request = api.RoomParticipantIdentity(room=call.job.room.name, identity="agent")
        await call.job.api.room.remove_participant(request)
        await call.wait(1)
        assert (call.job.room.isconnected(), call.ending) == (False, None)
        assert call.close_reason is not None


async def test_misuse_is_named():
    with pytest.raises(ValueError, match="need outbound=True"):
        Call(serve(), ring=5)
    with pytest.raises(ValueError, match="0 or more"):
        Call(serve(), outbound=True, ring=-1)
    with pytest.raises(ValueError, match="need an entrypoint"):
        Call(Teller, room_metadata="{}")
    async with Call(Teller) as call:
        with pytest.raises(ValueError, match="only the keys"):
            await call.press("1x")
        with pytest.raises(ValueError, match="pass an entrypoint"):
            await call.press("1")


async def test_no_reply_is_due_once_the_caller_has_been_transferred():
    async def plan(ctx, session):
        set_outage_plan(session, OutagePlan(apology="Sorry.", transfer_to="+15550199"))

    async with Call(serve(extra=plan), caller_attributes=SIP) as call:
        call.faults.hang("llm.request")
        await call.say("Hello.")
        await call.wait(5)
    assert (call.ending, call.close_reason, call.problems) == ("transferred", "error", [])
