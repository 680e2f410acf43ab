"""A `DecisionModelFallbackAdapter` whose models hang or fail."""

import pytest
from livekit.agents import APIConnectionError

from livekit_hardened.confirm.decisions import Judges
from livekit_hardened.confirm.support import ends_within, settle


@pytest.mark.regression
async def test_a_model_that_ignores_its_timeout_is_replaced(faults):
    faults.swallow_cancellation("primary.evaluate", times=1)
    assert await ends_within(1.1, Judges(faults).decide()) == "backup"


@pytest.mark.regression
async def test_a_backup_recovers_while_the_primary_serves(faults):
    judges = Judges(faults)
    faults.fail("primary.evaluate", times=1)
    faults.fail("backup.evaluate", times=2)
    with pytest.raises(APIConnectionError):
        await judges.decide()
    await settle()
    assert await judges.decide() == "primary"
    await settle()
    assert judges.changes[-1] == ("backup", True)
