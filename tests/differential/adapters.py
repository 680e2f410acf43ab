"""Calls, with adapters or without, whose providers are healthy, but slow, stateful or quiet.

Most must go exactly as on stock. In those that name a kind as `raced`, its primary is late enough
for the backup to be asked, and the call must still come out the same.
"""

import re

from differential.comparison import without
from differential.ledger import Entry
from differential.odd_providers import SETTLED
from differential.plans import Dice, Plan

TIMEOUTS = {"stt": 10, "llm": 5, "tts": 10}
REQUESTS = ["hello", "book", "book a table"]
WITH_A_PAUSE = "my number is ... five five"


def generate(seed):
    dice = Dice(seed)
    return _raced_call(dice) if dice.chance(0.35) else _call_that_needs_no_backup(dice)


def _call_that_needs_no_backup(dice):
    extra = _providers(dice, slowest_graph=90)
    extra["decides_turns"] = dice.chance(0.3)
    extra["down"] = dice.chance(0.35) and dice.choice(list(TIMEOUTS))
    utterances = [*REQUESTS, WITH_A_PAUSE, "cough"]
    moves = [[dice.seconds((3, 8), (12, 30)), "say", dice.choice(utterances)] for _ in range(4)]
    if extra["down"]:
        moves[0][0] = SETTLED + dice.seconds((0, 1))
    ends_after = dice.seconds((5, 30 + extra["llm_latency"]))
    preemptive = dice.chance(0.5)
    extra["alone"] = not extra["down"] and dice.chance(0.5)  # the LLM and the TTS have no adapter
    return _plan(extra, moves=moves, ends_after=ends_after, preemptive=preemptive)


def _raced_call(dice):
    """A race moves all that follows it, so each turn is left time to end."""
    extra, utterances = _providers(dice, slowest_graph=9), [*REQUESTS, "cough"]
    kind = extra["raced"] = dice.choice(list(TIMEOUTS))
    if kind == "llm":
        extra["graphs"] = []
    if kind == "stt" and dice.chance(0.5):
        extra["ignores_coughs"], utterances = True, ["cough", "book"]
    else:
        extra[f"{kind}_latency"] = (extra["delay"] or TIMEOUTS[kind]) * dice.seconds((1.1, 1.6))
        utterances = REQUESTS if kind == "stt" else utterances
    moves = [[dice.seconds((80, 81)), "say", dice.choice(utterances)] for _ in range(2)]
    moves[0][0] = dice.seconds((1, 2))
    return _plan(extra, moves=moves, ends_after=dice.seconds((80, 81)))


def _providers(dice, slowest_graph):
    """Each primary gives its first output in time, unless a graph forbids a race."""
    delay = dice.choice([None, 1])
    extra = {f"{k}_latency": dice.seconds((0.1, 0.45 * (delay or t))) for k, t in TIMEOUTS.items()}
    if graphs := dice.choice([[], ["llm"], ["llm2"], ["llm", "llm2"]]):
        slowest = slowest_graph if "llm" in graphs else min(slowest_graph, 40)
        extra["llm_latency"] = dice.seconds((1.1, 9), (5, slowest))
    is_local = dice.chance(0.5)
    return extra | {
        "delay": delay,
        "whisper": dice.chance(0.5),
        "graphs": graphs,
        "preamble": dice.chance(0.5),
        "local_tts": is_local,
        "seconds_per_word": 0.6 * (is_local and dice.chance(0.5)),
    }


def _plan(extra, **fields):
    extra = {name: value for name, value in extra.items() if value}
    return Plan(providers="differential.odd_providers:adapters", extra=extra, **fields)


def no_provider_fails_on_stock(call):
    since = SETTLED if call.plan.extra.get("down") else 0
    failures = call.stock.find("availability: * False", "events: error *")
    call.forbid("the plan's providers are not healthy", (e for e in failures if e.time >= since))


def the_outage_before_the_call_is_not_compared(call):
    """It is there only to leave a backup marked down."""
    if call.plan.extra.get("down"):
        lost, added = ([e for e in side if e.time < SETTLED] for side in (call.stock, call.ours))
        call.allow(added=added, lost=lost)


def a_slow_repeatable_model_is_asked_again_once_in_a_call(call):
    extra = call.plan.extra
    if extra.get("raced") == "llm" or "llm" in extra.get("graphs", ()):
        return
    if extra["llm_latency"] > (extra.get("delay", 2) if extra.get("alone") else 2):
        added = [entry for entry in call.only_ours() if entry.channel == "llm"]
        requests = [entry for entry in added if entry.subject == "request"]
        if extra["llm_latency"] > 2:  # a shorter delay is the user's choice
            call.forbid("more than one extra request", requests[1:])
        call.allow(added=added)


def a_race_changes_only_who_answers_and_when(call):
    if not (kind := call.plan.extra.get("raced")):
        return

    def outcome(entries):
        changing = (kind, f"{kind}2", "availability", "events", "metrics")
        kept = [e for e in entries if e.channel not in changing or e.subject == "error"]
        # A TTS that goes by sentences adds a hundredth of a second.
        return [Entry(0, e.channel, *(re.sub(r"\d s$", " s", t) for t in e[2:])) for e in kept]

    call.left_of_stock, call.left_of_ours = outcome(call.left_of_stock), outcome(call.left_of_ours)
    ours, stock = (side.find("tts: synthesize *") for side in (call.ours, call.stock))
    call.forbid("a local model is asked twice", without(ours, stock, key=lambda e: e.text))


RULES = [
    no_provider_fails_on_stock,
    the_outage_before_the_call_is_not_compared,
    a_slow_repeatable_model_is_asked_again_once_in_a_call,
    a_race_changes_only_who_answers_and_when,
]
