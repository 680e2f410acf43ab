"""Whole calls under overlapping outages keep the invariants in outages/invariants.py.

SEEDS=2000 holds more calls. To shrink one that fails, run `python -m failover.outages SEED` in
tests/.
"""

import os
import subprocess
import sys

import pytest

from failover.outages.plan import FAULTS, TIMEOUTS
from support import ROOT

CALLS = int(os.environ.get("SEEDS", "25"))


@pytest.mark.regression
def test_the_caller_is_answered_once_and_nothing_is_left():
    command = [sys.executable, "-W", "ignore", "-m", "failover.outages", "0", str(CALLS)]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    if "calls broke an invariant" not in result.stdout:
        raise RuntimeError(result.stderr[-4000:])
    assert result.returncode == 0, result.stdout
    if CALLS >= 25:
        assert f"{len(TIMEOUTS) * len(FAULTS)} pairs" in result.stdout
