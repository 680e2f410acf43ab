"""The job ends under the session: its room goes, it leaves the room, or the worker is stopped."""

import pytest

from room.call import PATIENCE, SHORT_BUDGET, SHORT_CLOSE
from room.stage import GREETING

regression = pytest.mark.regression


@regression
async def test_the_room_is_deleted_during_a_stuck_tool(stage):
    call = await stage.greeted_call(["wait_for_ever"], budget=SHORT_BUDGET)
    await call.speak()
    await call.reach("tool began")
    await call.room.delete()
    await call.assert_ends_and_delivers()
    # The real server removes the caller and the agent in either order.
    assert call.noted("close") in (["job_shutdown"], ["participant_disconnected"])
    assert "tool 'wait_for_ever'" in call.log


async def test_the_room_is_deleted_while_the_agent_speaks(stage):
    call = await stage.dispatch(replies=["and " * 200])
    await call.hear_audio_since(0.5)
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert [message["interrupted"] for message in call.history("message")] == [True]


async def test_the_caller_never_joins(stage):
    call = await stage.dispatch(caller=False)
    await call.reach("started")
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert call.room.heard == 0


async def test_the_empty_room_is_deleted_while_the_entrypoint_waits(stage):
    call = await stage.dispatch(caller=False, waits_for_participant=True, race="delay_disconnected")
    await call.reach("waiting for a participant")
    await call.room.delete()
    await call.reach("race forced")
    await call.assert_ends_and_delivers(sessions=0)


@regression
async def test_a_tool_disconnects_from_the_room(stage):
    call = await stage.greeted_call(["leave_room"], race="lose_disconnected")
    await call.speak()
    await call.reach("left the room")
    await call.reach("race forced")
    await call.assert_ends_and_delivers()


@regression
async def test_sigterm_ends_a_quiet_call_and_a_stuck_one(stage):
    worker = await stage.start_worker(drain_timeout=2)
    quiet = await stage.greeted_call(worker=worker)
    stuck = await stage.greeted_call(["wait_for_ever"], budget=SHORT_BUDGET, worker=worker)
    await stuck.speak()
    await stuck.reach("tool began")
    assert await worker.stops_within(PATIENCE), worker.log
    for call in (quiet, stuck):
        await call.assert_delivered()
        assert call.noted("close") == ["job_shutdown"]
        assert call.messages[0] == ("assistant", GREETING)
        await call.assert_left_the_room()


async def test_a_room_that_nobody_joins_times_out(stage):
    call = await stage.dispatch(caller=False, timeouts={"empty_timeout": 15})
    await call.reach("started")
    await call.assert_ends_and_delivers()
    assert call.noted("disconnected") == ["ROOM_CLOSED"]


async def test_the_room_times_out_during_a_card_charge(stage):
    """At the server's default, 20 s after the hang-up."""
    call = await stage.greeted_call(["charge_card"])
    await call.speak()
    await call.reach("tool began")
    await call.hang_up()
    await call.reach("disconnected")
    assert (call.noted("disconnected"), call.noted("paid")) == (["ROOM_CLOSED"], [])
    await call.assert_ends_and_delivers()
    call.assert_paid()


@regression
async def test_the_room_times_out_during_a_stuck_tool(stage):
    call = await stage.greeted_call(
        ["wait_for_ever"], budget=(10, 3), timeouts={"departure_timeout": 2}
    )
    await call.speak()
    await call.reach("tool began")
    await call.hang_up()
    await call.reach("disconnected")
    await call.assert_ends_and_delivers(within=SHORT_CLOSE + 7)
    assert call.noted("disconnected") == ["ROOM_CLOSED"]
    assert call.noted("close") == ["participant_disconnected"]


async def test_the_agent_is_removed_during_a_card_charge(stage):
    call = await stage.greeted_call(["charge_card"])
    await call.speak()
    await call.reach("tool began")
    await call.room.remove_agent()
    await call.reach("terminated")
    await call.assert_ends_and_delivers(within=45)
    assert call.noted("disconnected") == ["PARTICIPANT_REMOVED"]
    call.assert_paid()


@regression
async def test_the_agent_is_removed_during_a_stuck_tool(stage):
    call = await stage.greeted_call(["wait_for_ever"], budget=SHORT_BUDGET)
    await call.speak()
    await call.reach("tool began")
    await call.room.remove_agent()
    await call.reach("terminated")
    await call.assert_ends_and_delivers(within=SHORT_CLOSE)
    assert call.noted("disconnected") == ["PARTICIPANT_REMOVED"]


@pytest.mark.parametrize("ending", ["by itself", "with the room"])
async def test_a_callback_gets_only_the_workers_shutdown_timeout(stage, ending):
    """The server ends every job whose agent has left the room, which starts those 10 s."""
    call = await stage.greeted_call(billing_takes=30, ends_with_session=ending == "by itself")
    await (call.hang_up() if ending == "by itself" else call.room.delete())
    await call.reach("billing began")
    assert await call.ends_within(25), call.log
    assert call.noted("terminated")
    assert (call.reports, call.noted("billing")) == (1, [])


@regression
async def test_a_callback_raises(stage):
    call = await stage.greeted_call(bad_callback=True, billing_takes=3)
    await call.room.delete()
    await call.assert_ends_and_delivers()


@regression
async def test_sigterm_after_the_server_has_ended_a_stuck_job(stage):
    worker = await stage.start_worker(drain_timeout=2)
    call = await stage.greeted_call(["wait_for_ever"], worker=worker)
    await call.speak()
    await call.reach("tool began")
    await call.room.delete()
    await call.reach("terminated")
    assert await worker.stops_within(PATIENCE), worker.log
    await call.assert_delivered()
