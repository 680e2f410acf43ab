"""The stall watch, with a room's own audio output."""

import asyncio

from room.stage import GREETING


async def test_a_late_caller_and_a_long_reply_are_no_stall(stage):
    worker = await stage.start_worker(env={"LIVEKIT_HARDENED_STALL_TIMEOUT": "4"})
    long = "word " * 32 + "end."
    call = await stage.dispatch(caller=False, worker=worker, replies=[GREETING, long])
    await call.reach("started")
    await asyncio.sleep(5)  # longer than the timeout
    await call.room.join("caller")
    await call.hear(GREETING)
    await call.speak()
    await call.hear("end.")
    await call.room.delete()
    await call.assert_ends_and_delivers()
    assert "livekit.agents.hardened: the caller" not in call.log
    assert "internal error" not in call.log
