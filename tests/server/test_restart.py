"""The server is killed in mid-call. It keeps its rooms in memory, so it forgets them."""

from room.stage import GREETING
from room.test_network import GIVING_UP, REPLY


async def restart(worker, call):
    await worker.server.kill()
    await call.reach("reconnecting")
    await worker.server.start()
    await call.reach("reconnected")
    await call.reach("the worker's return", lambda: worker.registrations == 2)


async def test_a_call_outlives_a_restart_and_the_worker_takes_the_next(stage):
    worker = await stage.start_worker()
    call = await stage.greeted_call(REPLY, worker=worker, ends_with_session=True)
    await restart(worker, call)
    await call.reach("the caller's return", lambda: len(call.noted("microphone")) == 2)
    await call.reach("the agent's return", lambda: call.room.others["caller"].subscriptions == 2)
    heard = call.room.heard
    await call.speak()
    await call.hear(REPLY)
    await call.hear_audio_since(heard)
    assert call.noted("close") == []
    await call.hang_up()
    await call.assert_ends_and_delivers()
    assert call.noted("close") == ["participant_disconnected"]
    assert call.messages[-1] == ("assistant", REPLY)

    following = await stage.greeted_call(worker=worker)
    await following.room.delete()
    await following.assert_ends_and_delivers()


async def test_a_card_charge_outlives_a_restart(stage):
    worker = await stage.start_worker()
    call = await stage.greeted_call(["charge_card"], worker=worker)
    await call.speak()
    await call.reach("tool began")
    await restart(worker, call)
    await call.reach("paid")
    await call.room.delete()
    await call.assert_ends_and_delivers()
    call.assert_paid()


async def test_a_job_ends_when_the_server_stays_down(stage):
    worker = await stage.start_worker()
    call = await stage.greeted_call(worker=worker)
    await worker.server.kill()
    await call.assert_ends_and_delivers(within=GIVING_UP)
    assert call.messages == [("assistant", GREETING)]
