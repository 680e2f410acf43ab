"""Adapters over healthy providers send what stock sends, however slow, stateful or quiet they are.

SEEDS=1000 holds more calls. To shrink one that fails, run
`python -m differential --module differential.adapters SEED` in tests/.
"""

import os

from differential.adapters import RULES, generate
from differential.seeds import assert_none_differs

SEEDS = int(os.environ.get("SEEDS", "24"))

# What the calls must reach on stock, or the comparison would prove little.
REACHED = [
    *("effects: payment * ends", "effects: tool book ends", "tts: synthesize Then on *"),
    *("history: assistant: One moment*payment*", "history: user: my number is five five *"),
    *(f"availability: {kind} False" for kind in ("stt", "llm", "tts")),
]


def test_healthy_providers_get_the_requests_that_stock_sends(compare):
    calls = (compare(generate(seed), RULES) for seed in range(SEEDS))
    unreached = assert_none_differs(calls, REACHED, "stock")
    if SEEDS >= 24:
        assert unreached == set()
