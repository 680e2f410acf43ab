"""Short runs of the growth measures, which count objects and so need no timing."""

import json

from support import ROOT, python


def test_nothing_piles_up():
    program = (
        "import growth, json, logging; logging.disable();"
        "measures = growth.many_sessions, growth.many_turns, growth.forced_closes,"
        "growth.slow_closes;"
        "print(json.dumps([measure(30) for measure in measures]))"
    )
    result = python("-c", program, cwd=ROOT / "benchmarks")
    assert json.loads(result.stdout) == [{"tasks": 0, "listeners": 0, "our objects": 0}] * 4
