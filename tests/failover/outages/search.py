"""Runs seeded calls, and says which invariants they break."""

import copy
from collections import Counter

from failover.outages.call import run
from failover.outages.invariants import breaches
from failover.outages.plan import plan_for


def broken_by(plan):
    return {line.partition(":")[0] for line in breaches(plan, run(plan))}


def search(seeds):
    broken, calls, faults_met = Counter(), 0, set()
    for seed in seeds:
        plan = plan_for(seed)
        record = run(plan)
        faults_met |= record.faults_met
        if lines := breaches(plan, record):
            print(f"seed {seed}:", *lines, sep="\n    ", flush=True)
            broken.update({line.partition(":")[0] for line in lines})
            calls += 1
    print(f"{len(faults_met)} pairs of a kind of provider and a fault were met")
    print(f"{calls} of {len(seeds)} calls broke an invariant", dict(broken))
    return bool(calls)


def shrink(plan):
    broken = broken_by(plan)
    for n, provider in enumerate(plan.providers if broken else []):
        for outage in provider.outages:
            smaller = copy.deepcopy(plan)
            smaller.providers[n].outages.remove(outage)
            if broken_by(smaller) & broken:
                plan = smaller
    return plan


def explain(seed):
    plan = shrink(plan_for(seed))
    record = run(plan)
    for at, who, what in record.log:
        print(f"{at:7.2f} {who} {what}")
    print(*plan.providers, sep="\n")
    print({name: value for name, value in vars(plan).items() if name != "providers"})
    print(*breaches(plan, record), sep="\n")
