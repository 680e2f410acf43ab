"""What ends a turn, a speech or a reply that is stuck does no harm to one that is only late.

SEEDS=1000 holds more calls. To shrink one that fails, run
`python -m differential --module differential.late SEED` in tests/.
"""

import os

from differential.late import RULES, generate
from differential.seeds import assert_none_differs

SEEDS = int(os.environ.get("SEEDS", "30"))

# What the calls must reach with the fixes, or the comparison would prove little.
REACHED = [
    *("effects: tool book ends", "effects: tool charge ends", "realtime: request *"),
    *("history: error withdraw: This tool did not run*", "history: user: and and *"),
]


def test_late_transcripts_reports_and_replies_change_no_work(compare):
    calls = (compare(generate(seed), RULES) for seed in range(SEEDS))
    unreached = assert_none_differs(calls, REACHED, "ours")
    if SEEDS >= 30:
        assert unreached == set()
