"""What ends a turn, a speech or a reply that is stuck does no harm to one that is only late.

SEEDS=1000 holds more calls. To shrink one that fails, run
`python -m differential --module differential.late SEED` in tests/.
"""

import os

from differential.late import RULES, generate

SEEDS = int(os.environ.get("SEEDS", "30"))

# What the calls must reach with the fixes, or the comparison would prove little.
REACHED = [
    *("effects: tool book ends", "effects: tool charge ends", "realtime: request *"),
    *("history: error withdraw: This tool did not run*", "history: user: and and *"),
]


def test_late_transcripts_reports_and_replies_change_no_work(compare):
    differing, unreached = {}, set(REACHED)
    for seed in range(SEEDS):
        call = compare(generate(seed), RULES)
        if call.differences:
            differing[seed] = str(call)
        unreached -= {pattern for pattern in unreached if call.ours.find(pattern)}
    first = next(iter(differing.values()), None)
    assert first is None, f"seeds {list(differing)} differ. The first is:\n{first}"
    if SEEDS >= 30:
        assert unreached == set()
