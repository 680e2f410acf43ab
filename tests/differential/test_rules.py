"""The rules hide no harm. Stock's ledger is compared with a copy to which one has been done."""

import pytest

from differential.comparison import Comparison
from differential.ledger import Entry
from differential.plans import CARD, SECRET
from differential.rules import RULES
from differential.test_known_calls import CALLS

WORDS = ("history", f"user: card {CARD} #1")
HARMS = [
    ("words during a handoff", Entry(4, "llm", "request", f"user: card {CARD} #1")),
    ("words during a handoff", Entry(9, *WORDS)),
    ("words during a handoff to a mask in stt_node", Entry(4, *WORDS)),
    ("words during a handoff from a mask in the turn hook", Entry(4, *WORDS)),
    ("words after drain()", Entry(4, *WORDS)),
    ("the next agent cannot start", Entry(9, *WORDS)),
    ("the next agent cannot start", Entry(9, "effects", "on_enter first", "begins")),
    ("the next agent cannot start", Entry(9, "script", "a hook runs again", "on_exit first")),
    ("the next agent cannot start", Entry(9, "room", "error", f"handoff_error {SECRET}")),
    ("the PIN task cannot start", Entry(9, "llm", "request", "user: withdraw")),
    ("the consent task cannot start", Entry(9, "effects", "tool pay", "begins")),
    ("the consent task cannot start", Entry(9, "effects", "close first", "user_initiated")),
    ("work outlasts the limit", Entry(100, "effects", "tool book", "is cancelled")),
    ("a task hands off and completes", Entry(99, "effects", "tool detour", "begins")),
    ("a backup replaces a session that cannot start", Entry(0, "effects", "close first")),
]


@pytest.mark.parametrize(("name", "harm"), HARMS, ids=str)
def test_an_added_harm_is_found(compare, name, harm):
    plan = CALLS[name][0]
    stock = compare(plan).stock
    assert not Comparison(plan, stock, stock, RULES).differences
    assert Comparison(plan, stock, [*stock, harm], RULES).differences


def test_any_entry_that_is_lost_late_or_out_of_order_is_found(compare):
    plan = CALLS["the room is deleted after a long goodbye"][0]
    stock = [*compare(plan).stock]
    for n, entry in enumerate(stock):
        before, after = stock[:n], stock[n + 1 :]
        harmed = [before + after, [*before, entry._replace(time=entry.time + 0.001), *after]]
        if entry.channel == "effects" and any(other.channel == "effects" for other in after):
            harmed.append([*before, *after, entry])
        if entry.channel != "script":
            assert all(Comparison(plan, stock, ours, RULES).differences for ours in harmed), entry
