"""The fallback adapter for decision models."""

import pytest
from livekit.agents import APIConnectionError

from support import before, ends_within, now, other_tasks, reached, settle
from teardown.sites import Phone, calls

if before("1.9.0"):
    pytest.skip("decision models have no adapter yet", allow_module_level=True)

from livekit_hardened.confirm.decisions import Judges

regression = pytest.mark.regression


async def test_a_slow_answer_inside_the_timeout_is_taken(faults):
    judges = Judges(faults)
    faults.delay("primary.evaluate", 0.9)
    assert (await judges.decide(), now(), judges.changes) == ("primary", pytest.approx(0.9), [])
    assert faults.visits("backup.evaluate") == 0


@regression
@pytest.mark.parametrize("ended_by", ["session", "adapter"])
async def test_a_stuck_probe_ends(faults, ended_by):
    judges, phone = Judges(faults), Phone(faults)

    async def fail_and_then_stick():
        fault = faults.hang if ended_by == "session" else faults.swallow_cancellation
        fault("primary.evaluate")
        raise APIConnectionError

    faults.call("primary.evaluate", fail_and_then_stick)
    faults.call("agent.tool", judges.decide)
    phone.session.options.session_close_transcript_timeout = 0
    await phone.start()
    await calls("look_up")(phone)
    await reached(faults, "primary.evaluate", times=2)
    if ended_by == "session":
        await ends_within(0.5, phone.session.aclose())
        assert other_tasks() == set()
    else:
        await ends_within(5.1, judges.adapter.aclose())


async def test_a_backup_that_is_down_is_sent_nothing_while_the_primary_serves(faults):
    judges = Judges(faults)
    faults.fail("primary.evaluate", times=1)
    faults.fail("backup.evaluate")
    with pytest.raises(APIConnectionError):
        await judges.decide()
    await settle()
    visits = faults.visits("backup.evaluate")
    assert await judges.decide() == "primary"
    await settle()
    assert faults.visits("backup.evaluate") == visits
