"""A `RealtimeModelFallbackAdapter` whose model disconnects."""

import pytest

from livekit_hardened.confirm.realtime_models import context, texts, three_models
from livekit_hardened.confirm.support import ends_within, events, reached, settle


@pytest.mark.regression
@pytest.mark.parametrize("start", ["hangs", "finishes"])
async def test_the_call_reaches_a_live_model_when_the_backup_dies_too(faults, start):
    adapter, a, b, c = three_models(faults)
    session = adapter.session()
    errors = events(session, "error")
    await session.update_chat_ctx(context("hello"))
    faults.delay("b.update", 1000 if start == "hangs" else 1)
    a.disconnect()
    await reached(faults, "b.update")
    b.disconnect()
    await settle(3)
    assert faults.still_open == ["c"]
    assert texts(c.sessions[0]) == ["hello"]
    assert [error.recoverable for error in errors] == [True, True]


@pytest.mark.regression
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_a_dead_model_that_will_not_close_does_not_hold_up_the_backup(faults, fault):
    adapter, a, b, _ = three_models(faults)
    session = adapter.session()
    getattr(faults, fault)("a.close")
    a.disconnect()
    await settle(1.1)
    assert len(b.sessions) == 1
    await ends_within(5.1, session.aclose())
