"""The connection to the room fails in mid-call."""

from room.stage import GREETING

REPLY = "Yes, I am still here."
GIVING_UP = 150  # the SDK tries for about a minute


async def test_signalling_is_lost_and_every_reconnect_is_refused(stage):
    call = await stage.greeted_call()
    call.room.refuses_signalling = True
    call.room.drop_signalling()
    await call.reach("a refusal", lambda: call.room.seen["refused"])
    await call.assert_ends_and_delivers(within=GIVING_UP)
    assert call.messages == [("assistant", GREETING)]


async def test_signalling_is_lost_and_resumed(stage):
    call = await stage.greeted_call(REPLY, ends_with_session=True)
    call.room.drop_signalling()
    await call.reach("reconnected")
    await call.reach("a resume", lambda: call.room.seen["resume"])
    heard = call.room.heard
    await call.speak()
    await call.hear(REPLY)
    await call.hear_audio_since(heard)
    await call.hang_up()
    await call.assert_closes("participant_disconnected")
    await call.assert_ends_and_delivers()
    assert call.messages[-1] == ("assistant", REPLY)


async def test_media_is_lost_and_the_job_is_ended_while_it_reconnects(stage):
    call = await stage.dispatch(replies=["and " * 400], budget=(8, 3))
    await call.hear_audio_since(0.5)
    call.room.network.drops_media = True
    await call.reach("reconnecting", seconds=GIVING_UP)
    await call.terminate()
    await call.assert_ends_and_delivers()
    assert [message["interrupted"] for message in call.history("message")] == [True]


async def test_media_is_lost_and_comes_back(stage):
    call = await stage.greeted_call(REPLY)
    call.room.network.drops_media = True
    await call.reach("reconnecting", seconds=GIVING_UP)
    call.room.network.drops_media = False
    await call.reach("reconnected", seconds=GIVING_UP)
    heard = call.room.heard
    await call.speak()
    await call.hear(REPLY)
    await call.hear_audio_since(heard)
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert call.messages[-1] == ("assistant", REPLY)
