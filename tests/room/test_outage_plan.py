"""An outage plan, with a room's own audio output and captions."""

import pytest


async def test_a_caller_with_no_voice_to_answer_hears_both_phrases_and_is_hung_up_on(stage):
    worker = await stage.start_worker("plan_program.py")
    call = await stage.greeted_call("Never heard.", worker=worker, stuck="tts")
    await call.cue("break_provider")
    await call.reach("provider broken")
    heard = call.room.heard
    await call.speak()
    await call.reach("plan")
    await call.assert_ends_and_delivers()
    assert (call.noted("plan"), call.noted("close")) == (["hold apology hang_up"], ["error"])
    assert call.noted("disconnected") == ["ROOM_DELETED"]
    assert call.room.heard - heard == pytest.approx(5 * 0.25, abs=0.4)
    assert [role for role, _ in call.messages] == ["assistant", "user"]
    for complaint in ("internal error", "playback_finished", "flush is in progress"):
        assert complaint not in call.log
