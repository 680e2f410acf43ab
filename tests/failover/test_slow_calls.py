"""Whatever finishes on stock finishes with the fixes, however slow the providers are."""

import json
from pathlib import Path

import pytest

from failover.slow_calls import CALLS, REPLY, TURNS
from support import python


def calls(**settings):
    result = python(Path(__file__).with_name("slow_calls.py"), **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def stock():
    results = calls(DISABLE="all")
    finished = [(history.count(REPLY), charges) for _, history, charges, *_ in results]
    assert finished == [(TURNS, TURNS)] * CALLS
    return results


@pytest.mark.parametrize("delay", ["", "1"])
def test_slow_calls_end_as_they_do_on_stock(stock, delay):
    for seed, (ours, theirs) in enumerate(zip(calls(HEDGE_DELAY=delay), stock, strict=True)):
        assert ours == theirs, f"seed {seed}"
