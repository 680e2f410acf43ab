"""At default settings, whatever finishes on stock finishes with the fixes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, python

CALLS = int(os.environ.get("SEEDS", "150"))


def outcomes(disable):
    result = python("-W", "ignore", ROOT / "tests/teardown/slow_calls.py", CALLS, DISABLE=disable)
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stderr.count("internal error") == 0
    calls = json.loads(result.stdout)
    assert len(calls) == CALLS
    return calls


def test_no_slow_but_healthy_work_is_lost():
    with ThreadPoolExecutor() as pool:
        pairs = list(zip(*pool.map(outcomes, ["all", ""]), strict=True))
    lost = {}
    for seed, (stock, ours) in enumerate(pairs):
        healthy = stock["close took"] < 59.9
        if healthy and (missing := set(stock["in time"]) - set(ours["finished"])):
            lost[seed] = missing
    assert lost == {}
    assert sum(26 < stock["close took"] < 59.9 for stock, _ in pairs) > CALLS / 10
    assert max(ours["close took"] for _, ours in pairs) <= 25.5 + 4  # and a reply that is playing
