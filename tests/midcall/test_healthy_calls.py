"""A call in which nothing fails goes exactly as it does on stock."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, python

CALLS = int(os.environ.get("SEEDS", "24"))


def calls(disable):
    result = python("-W", "ignore", ROOT / "tests/midcall/healthy_calls.py", CALLS, DISABLE=disable)
    assert (result.returncode, result.stderr[-2000:]) == (0, "")
    return json.loads(result.stdout)


def test_events_their_times_and_the_history_are_those_of_stock():
    with ThreadPoolExecutor() as pool:
        stock, ours = pool.map(calls, ["all", ""])
    for seed in range(CALLS):
        assert ours[seed] == stock[seed], f"seed {seed}"

    items = [item for call in stock for item in call["history"]]
    tools = {item["name"] for item in items if item.get("is_error") == "False"}
    assert tools == {"look_up", "take_note", "announce", "ask_name", "transfer"}
    assert any(item.get("interrupted") == "True" for item in items)
    assert all(call["played"] > 0 for call in stock)
