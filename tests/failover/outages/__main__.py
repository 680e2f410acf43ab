"""Searches seeds for a broken invariant, or explains one. In `tests/`:

python -m failover.outages 0 2000    # the seeds from 0 to 1999
python -m failover.outages 17        # one call, without the outages that its breach does not need
"""

import copy
import logging
import sys
from collections import Counter

from failover.outages.call import run
from failover.outages.invariants import breaches
from failover.outages.plan import plan_for


def broken_by(plan):
    return {line.partition(":")[0] for line in breaches(plan, run(plan))}


def search(seeds):
    broken, calls = Counter(), 0
    for seed in seeds:
        plan = plan_for(seed)
        if lines := breaches(plan, run(plan)):
            print(f"seed {seed}:", *lines, sep="\n    ", flush=True)
            broken.update({line.partition(":")[0] for line in lines})
            calls += 1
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


if __name__ == "__main__":
    logging.disable()
    numbers = [int(argument) for argument in sys.argv[1:]]
    sys.exit(explain(*numbers) if len(numbers) == 1 else search(range(*numbers)))
