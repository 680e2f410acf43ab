"""At default settings, a call goes as it does on stock, but for the differences in rules.py.

SEEDS=3000 holds more calls. To shrink one that fails, run `python -m differential SEED` in tests/.
"""

import os

from differential.plans import generate

SEEDS = int(os.environ.get("SEEDS", "100"))

# What the first hundred calls must reach on stock, or the comparison would prove little.
REACHED = [
    *(f"effects: tool {name} ends" for name in ("book", "research", "transfer", "pay", "goodbye")),
    *("effects: gate Your PIN? *", "effects: on_enter next ends", "effects: turn hook ends"),
    *("effects: start() raises *", "script: handoff fails", "tasks: task in a tool raises *"),
    *("tasks: task in a hook raises *", "effects: shared toolset gains a user"),
    *("effects: DeleteRoom *", "effects: notes are taken", "room: conversation_item_added *"),
    *("history: user: *card [*][*][*][*] *", "history: * (interrupted)", "realtime: request *"),
]


def test_generated_calls_go_as_on_stock(compare):
    differing, unreached, slow_closes = {}, set(REACHED), 0
    for seed in range(SEEDS):
        call = compare(generate(seed))
        if call.differences:
            differing[seed] = str(call)
        unreached -= {pattern for pattern in unreached if call.stock.find(pattern)}
        asked = call.stock.first("script: close is asked for*")
        slow_closes += 26 < call.stock.first("effects: close *") - asked < 120
    first = next(iter(differing.values()), None)
    assert first is None, f"seeds {list(differing)} differ. The first is:\n{first}"
    if SEEDS >= 100:
        assert unreached == set()
        assert slow_closes > SEEDS / 10
