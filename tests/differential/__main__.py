"""Shows how calls differ from stock. In tests/, run `python -m differential` with:

0-1000         to count the ways in which these seeds differ, with examples
17             to shrink that seed's call, and show how it differs
'Plan(...)'    to print both ledgers of a call, and how they differ
"""

import argparse
import importlib
from collections import Counter, defaultdict

from differential import rules
from differential.comparison import Comparison
from differential.pair import Pair
from differential.plans import Plan
from differential.shrinking import shrink

EXAMPLES = 2


def survey(compare, plans):
    seeds, used = defaultdict(list), Counter()
    for seed, plan in plans:
        comparison = compare(plan)
        used.update(comparison.rules_used)
        if comparison.differences:
            first = comparison.differences[0]
            seeds[first.kind].append(seed)
            if len(seeds[first.kind]) <= EXAMPLES:
                print(f"seed {seed}: {comparison}", end="\n\n", flush=True)
    for kind in sorted(seeds, key=lambda kind: -len(seeds[kind])):
        print(f"{len(seeds[kind]):5}  {kind}  {seeds[kind][:8]}")
    print(f"{sum(map(len, seeds.values()))} differ. Rules used: {dict(used)}")


def explain(compare, plan):
    def first_kind(plan):
        return [difference.kind for difference in compare(plan).differences[:1]]

    if kind := first_kind(plan):
        plan = shrink(plan, lambda simpler: first_kind(simpler) == kind)
    print(compare(plan), end="\n\n")


def show(comparison):
    for name, entries in (("stock", comparison.stock), ("ours", comparison.ours)):
        print(name, *sorted(entries, key=lambda entry: entry.time), sep="\n")
    print(comparison)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("calls", nargs="+")
    parser.add_argument("--module", default="differential.plans", help="has generate(seed)")
    arguments = parser.parse_args()
    module = importlib.import_module(arguments.module)

    with Pair() as pair:

        def compare(plan):
            return Comparison(plan, *pair.hold(plan), getattr(module, "RULES", rules.RULES))

        for calls in arguments.calls:
            if calls.startswith("Plan("):
                show(compare(eval(calls, {"Plan": Plan})))
            elif calls.isdigit():
                explain(compare, module.generate(int(calls)))
            else:
                seeds = range(*map(int, calls.split("-")))
                survey(compare, ((seed, module.generate(seed)) for seed in seeds))


main()
