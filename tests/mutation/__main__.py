"""Removes each of the fixes' changes in turn, in a copy of the checkout, and prints the ones that
no test misses. Run it with `make mutate`.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from mutation.mutants import mutants_of
from mutation.suites import tests_for
from mutation.trial import first_failure, import_stock, lines_planned

ROOT = Path(__file__).parents[2]
PACKAGE = "livekit-agents/livekit_hardened"


def cpu_minutes():
    return sum(os.times()[:4]) / 60


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make mutate ARGS=", description=__doc__)
    parser.add_argument("only", nargs="*", help="fixes, shared folders, or a survivor's FILE:LINE")
    parser.add_argument("--sample", type=int, help="how many mutants to try")
    parser.add_argument("--seed", type=int, default=0, help="for the order of the mutants")
    parser.add_argument("--minutes", type=float, help="begin no mutant after so much CPU time")
    return parser.parse_args()


def choose(copy, only):
    def names(mutant):
        return {mutant.owner, str(mutant).split()[0]}

    package, planned = copy / PACKAGE, lines_planned(copy)
    mutants = [m for m in mutants_of(package) if (package / m.path, m.statement.lineno) in planned]
    if unknown := only.difference(*map(names, mutants)):
        sys.exit(f"nothing to remove on this release in {', '.join(sorted(unknown))}")
    return [mutant for mutant in mutants if not only or names(mutant) & only]


def main(options, copy):
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    import_stock()
    mutants, failures = choose(copy, set(options.only)), {}
    random.Random(options.seed).shuffle(mutants)
    for mutant in mutants[: options.sample]:
        if options.minutes and cpu_minutes() > options.minutes:
            break
        with mutant.applied_to(copy / PACKAGE):
            failures[mutant] = first_failure(copy, tests_for(mutant.owner, copy))
        print(f"{mutant}\n    {failures[mutant] or 'SURVIVED'}", flush=True)

    witnesses = sorted(set(filter(None, failures.values())))
    if witnesses and (broken := first_failure(copy, witnesses)):
        sys.exit(f"{broken} fails with nothing removed, so it proves nothing")
    survivors = [mutant for mutant, failure in failures.items() if failure is None]
    print(f"\nTried {len(failures)} of {len(mutants)} mutants, and {len(survivors)} survived.")
    for mutant in survivors:
        print(mutant)
    return bool(survivors)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parse_arguments(), Path(folder, "checkout")))
