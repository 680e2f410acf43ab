"""A reply that has failed is owed only until the caller's next turn."""

from midcall.stall_rig import Line


async def test_a_next_turn_that_needs_no_reply_is_no_stall(faults):
    call = await Line(faults).start()
    faults.fail("llm.request", RuntimeError(), times=1)
    await call.say(wait=3)
    await call.say("ignore me")
    assert (faults.visits("turn"), len(call.errors), call.replies) == (2, 1, [])
    assert call.stalls == []
    await call.end()
