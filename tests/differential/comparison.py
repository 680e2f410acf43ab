"""Compares the ledger of a call on stock with that of the same call with the fixes."""

import difflib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

# These come from tasks of their own, in no fixed order within one instant, even on stock.
UNORDERED = ("metrics",)
SHOWN = 2


@dataclass
class Difference:
    time: float
    kind: str
    """A few words, the same for all calls that differ in this way."""
    evidence: str

    def __str__(self):
        return f"{self.kind}\n{self.evidence}"


class Comparison:
    """`stock` and `ours` are the two ledgers. Each rule takes out of `left_of_stock` and
    `left_of_ours` the entries that it accounts for, and what is left must be the same.
    """

    def __init__(self, plan, stock, ours, rules):
        self.plan, self.stock, self.ours = plan, Record(stock), Record(ours)
        self.left_of_stock, self.left_of_ours = (
            [entry for entry in side if entry.channel != "script"] for side in (stock, ours)
        )
        self.differences = []
        self.rules_used = [rule.__name__ for rule in rules if self._is_changed_by(rule)]
        self.differences += self._compare_what_is_left()
        self.differences.sort(key=lambda d: (d.time, not d.kind.startswith("effects"), d.kind))

    def __str__(self):
        used = f"rules used: {', '.join(self.rules_used) or 'none'}"
        others = [f"and at {d.time:.3f}, {d.kind}" for d in self.differences[SHOWN:]]
        return "\n".join([repr(self.plan), used, *map(str, self.differences[:SHOWN]), *others])

    def forbid(self, what, entries):
        """For a rule: each of these entries is a difference that it does not allow."""
        if entries := list(entries):
            evidence = "\n".join(str(entry)[:200] for entry in entries[:5])
            kind = f"{what}: {entries[0].channel}: {entries[0].subject.partition(':')[0]}"
            self.differences.append(Difference(entries[0].time, kind, evidence))

    def only_ours(self):
        return without(self.left_of_ours, self.left_of_stock)

    def only_stocks(self):
        return without(self.left_of_stock, self.left_of_ours)

    def allow(self, *, added=(), lost=()):
        self.left_of_ours = without(self.left_of_ours, added)
        self.left_of_stock = without(self.left_of_stock, lost)

    def _is_changed_by(self, rule):
        before = self.left_of_stock, self.left_of_ours
        rule(self)
        return before != (self.left_of_stock, self.left_of_ours)

    def _compare_what_is_left(self):
        stock, ours = by_channel(self.left_of_stock), by_channel(self.left_of_ours)
        for channel in stock.keys() | ours.keys():
            if stock[channel] != ours[channel]:
                yield _difference(channel, stock[channel], ours[channel])


class Record(tuple):
    """Entries, to be searched with patterns as for `Entry.matches`."""

    def find(self, *patterns):
        return [entry for entry in self if entry.matches(*patterns)]

    def since(self, *patterns):
        """What comes after the first such entry."""
        place = next((n for n, entry in enumerate(self) if entry.matches(*patterns)), len(self))
        return Record(self[place + 1 :])

    def first(self, *patterns):
        """The time of the first such entry, or infinity."""
        return min((entry.time for entry in self.find(*patterns)), default=math.inf)


def without(entries, others, key=lambda entry: entry):
    """`entries`, less one for each of `others`."""
    counts, kept = Counter(map(key, others)), []
    for entry in entries:
        counts[key(entry)] -= 1
        if counts[key(entry)] < 0:
            kept.append(entry)
    return kept


def by_channel(entries):
    channels = defaultdict(list)
    for entry in entries:
        channels[entry.channel].append(entry)
    for channel in UNORDERED:
        channels[channel].sort()
    return channels


def _difference(channel, stock, ours):
    same = next((n for n, (a, b) in enumerate(zip(stock, ours, strict=False)) if a != b), None)
    same = min(len(stock), len(ours)) if same is None else same
    first = min(stock[same : same + 1] + ours[same : same + 1], key=lambda entry: entry.time)
    untimed = [[entry[1:] for entry in side[same:]] for side in (stock, ours)]
    on_stock, with_fixes = (side.count(first[1:]) for side in untimed)
    if on_stock != with_fixes:
        how = "lost" if on_stock > with_fixes else "added"
    else:
        how = "reordered" if first in stock[same:] and first in ours[same:] else "moved"
    lines = difflib.unified_diff(*(list(map(str, side)) for side in (stock, ours)), n=1)
    evidence = [line[:200] for line in lines if not line.startswith(("---", "+++", "@@"))]
    kind = f"{channel}: {how}: {first.subject.partition(':')[0]}"
    return Difference(first.time, kind, "\n".join(evidence[:16]))
