"""Whatever finishes on stock finishes with the fixes, however slow a healthy provider is."""

import json

from support import ROOT, python


def test_slow_but_healthy_streams_come_out_as_on_stock():
    runs = [python(ROOT / "tests/failover/slow_streams.py", DISABLE=off) for off in ("all", "")]
    assert [run.returncode for run in runs] == [0, 0], runs[0].stderr + runs[1].stderr
    assert "internal error" not in runs[1].stderr
    stock, ours = (json.loads(run.stdout) for run in runs)
    assert [name for name, call in stock.items() if call["heard"] != call["said"]] == []
    assert len(stock) >= 30
    assert ours == stock
