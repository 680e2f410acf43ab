"""The caller leaves while something is under way."""

import pytest

from room.call import SHORT_BUDGET, SHORT_CLOSE
from room.stage import GREETING

regression = pytest.mark.regression

MONOLOGUE = " ".join(["Listen"] + ["and"] * 200)


async def test_a_slow_card_charge_is_paid_and_reported(stage):
    call = await stage.greeted_call(["charge_card"], ends_with_session=True)
    await call.speak()
    await call.reach("tool began")
    await call.hang_up()
    await call.assert_closes("participant_disconnected", within=45)
    assert call.noted("paid"), call.log
    await call.assert_ends_and_delivers()
    call.assert_paid()


async def test_while_the_agent_speaks(stage):
    call = await stage.dispatch(replies=[MONOLOGUE], ends_with_session=True)
    await call.reach("the first words", lambda: "Listen and and and" in call.room.transcript)
    await call.hear_audio_since(0)
    await call.hang_up()
    await call.assert_closes("participant_disconnected")
    await call.assert_ends_and_delivers()
    [message] = call.history("message")
    assert message["interrupted"]
    assert message["content"][0].startswith("Listen")
    assert len(message["content"][0]) < len(MONOLOGUE)
    await call.assert_left_the_room()
    assert "livekit.agents.hardened" not in call.log


async def test_while_the_caller_speaks(stage):
    call = await stage.greeted_call(ends_with_session=True)
    await call.start_speaking()
    await call.hang_up()
    await call.assert_closes("participant_disconnected")
    await call.assert_ends_and_delivers()
    assert call.messages[0] == ("assistant", GREETING)
    assert "livekit.agents.hardened" not in call.log


@regression
async def test_during_a_stuck_tool(stage):
    call = await stage.greeted_call(["wait_for_ever"], budget=SHORT_BUDGET, ends_with_session=True)
    await call.speak()
    await call.reach("tool began")
    await call.hang_up()
    await call.assert_closes("participant_disconnected", within=SHORT_CLOSE)
    await call.assert_ends_and_delivers()
    assert "tool 'wait_for_ever'" in call.log
    assert call.report_parts["audio"]


async def test_delete_room_on_close_ends_the_job(stage):
    call = await stage.greeted_call(room_options={"delete_room_on_close": True})
    await call.hang_up()
    await call.reach("DeleteRoom", lambda: call.room.seen["DeleteRoom"])
    await call.assert_ends_and_delivers()
    assert call.room.seen["DeleteRoom"] == 1


async def test_delete_room_on_close_waits_for_a_slow_tool(stage):
    call = await stage.greeted_call(
        ["charge_card"],
        room_options={"delete_room_on_close": True},
        timeouts={"departure_timeout": 60},
    )
    await call.speak()
    await call.reach("tool began")
    await call.hang_up()
    await call.assert_closes("participant_disconnected", within=45)
    await call.reach("DeleteRoom", lambda: call.room.seen["DeleteRoom"])
    assert call.noted("paid"), call.log
    await call.assert_ends_and_delivers()


async def test_delete_room_on_close_with_an_api_that_hangs(stage):
    call = await stage.greeted_call(
        room_options={"delete_room_on_close": True}, budget=SHORT_BUDGET, ends_with_session=True
    )
    call.room.hangs_on_delete = True
    await call.hang_up()
    await call.reach("DeleteRoom", lambda: call.room.seen["DeleteRoom"])
    await call.assert_closes("participant_disconnected", within=SHORT_CLOSE)
    await call.assert_ends_and_delivers()
    await call.assert_left_the_room()
