"""Installs each supported release, runs the tests with the fixes on and off, and prints a table.

Usage: matrix.py UV "ENVIRONMENT ..." [RELEASE ...]. The environments work side by side.
With the fixes off, the package's tests must fail for exactly the fixes that are otherwise active.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import install

RELEASES = [
    *(f"1.6.{n}" for n in range(4, 11)),
    *(f"1.7.{n}" for n in range(2)),
    *(f"1.8.{n}" for n in range(11)),
    "1.9.0",
]
PACKAGE_TESTS = "livekit-agents/livekit_hardened/confirm"
# No cache, since the environments share this checkout. Warnings would bury a failure.
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings"]


def column(uv, python, release):
    def run(*args, disable="", cwd=None):
        env = os.environ | {"LIVEKIT_HARDENED_DISABLE": disable}
        return subprocess.run([python, *args], env=env, cwd=cwd, capture_output=True, text=True)

    def verdict(result, passed=None):
        if result.returncode == 0 if passed is None else passed:
            return "pass"
        print(release, result.stdout[-4000:], result.stderr[-2000:], sep="\n", file=sys.stderr)
        return "FAIL"

    if install.main(uv, python, "livekit-agents[mcp]", f"livekit-agents=={release}"):
        sys.exit(f"{release} could not be installed")
    status = run("-m", "livekit_hardened", "--json")
    states = {fix["name"]: fix["state"] for fix in json.loads(status.stdout)["fixes"]}

    with tempfile.TemporaryDirectory() as elsewhere:
        as_a_user = [*PYTEST, "--tb=short", "-rf", "--pyargs", "livekit_hardened"]
        on, off = (run(*as_a_user, disable=names, cwd=elsewhere) for names in ("", "all"))
    failed = set(re.findall(r"^FAILED \S*?test_(\w+)\.py::", off.stdout, re.MULTILINE))
    active = {name for name, state in states.items() if state == "active"}
    verdicts = {
        "status": verdict(status),
        "package's tests": verdict(on),
        "package's tests, fixes off": verdict(off, failed == active),
        "regression tests": verdict(
            run(*PYTEST, "--tb=short", "-m", "regression", f"--deselect={PACKAGE_TESTS}")
        ),
        "confirm": verdict(run(*PYTEST, "--tb=short", "--confirm", disable="all")),
    }
    print(release, verdicts, file=sys.stderr)
    return {f"`{name}`": state for name, state in states.items()} | verdicts


def main(uv, environments, *releases):
    pythons = iter([os.path.abspath(f"{folder}/bin/python") for folder in environments.split()])
    own = threading.local()

    def take_an_environment():
        own.python = next(pythons)

    releases = releases or RELEASES
    with ThreadPoolExecutor(len(environments.split()), initializer=take_an_environment) as pool:
        results = pool.map(lambda release: column(uv, own.python, release), releases)
        columns = dict(zip(releases, results, strict=True))
    groups = [list(group) for _, group in itertools.groupby(columns, columns.get)]
    heads = [" to ".join(dict.fromkeys([group[0], group[-1]])) for group in groups]
    rows = [["Fix", *heads], ["---"] * (len(groups) + 1)]
    for name in columns[groups[0][0]]:
        rows.append([name, *(columns[group[0]][name] for group in groups)])
    for row in rows:
        print(f"| {' | '.join(row)} |")
    return any("FAIL" in cells.values() for cells in columns.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
