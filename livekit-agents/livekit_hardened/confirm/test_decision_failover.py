"""A `DecisionModelFallbackAdapter` whose models hang or fail."""

import pytest

from livekit_hardened.confirm.decisions import Judges
from livekit_hardened.confirm.support import ends_within


@pytest.mark.regression
async def test_a_model_that_ignores_its_timeout_is_replaced(faults):
    faults.swallow_cancellation("primary.evaluate", times=1)
    assert await ends_within(1.1, Judges(faults).decide()) == "backup"
