"""The job ends under the session: its room goes, it leaves the room, or the worker is stopped."""

import pytest

from room.call import PATIENCE, SHORT_BUDGET
from room.stage import GREETING

regression = pytest.mark.regression


@regression
async def test_the_room_is_deleted_during_a_stuck_tool(stage):
    call = await stage.greeted_call(["wait_for_ever"], budget=SHORT_BUDGET)
    await call.speak()
    await call.reach("tool began")
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert call.noted("close") == ["job_shutdown"]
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
        assert call.room.seen["leave"] == 1
