"""Installs each supported release into this environment, and prints the state of each fix on it.

Runs the regression tests with the fixes on and off, too. Usage: matrix.py UV [RELEASE ...]
"""

import itertools
import json
import os
import subprocess
import sys

import install

RELEASES = [
    *(f"1.6.{n}" for n in range(4, 11)),
    *(f"1.7.{n}" for n in range(2)),
    *(f"1.8.{n}" for n in range(11)),
    "1.9.0",
]


def python(*args, disable=""):
    env = os.environ | {"LIVEKIT_HARDENED_DISABLE": disable}
    result = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout[-4000:], result.stderr[-2000:], file=sys.stderr)
    return result


def column(uv, release):
    if install.main(uv, sys.executable, "livekit-agents[mcp]", f"livekit-agents=={release}"):
        sys.exit(f"{release} could not be installed")
    status = python("-m", "livekit_hardened", "--json")
    checks = {
        "status": status,
        "regression tests": python("-m", "pytest", "-q", "--tb=short", "-m", "regression"),
        "confirm": python("-m", "pytest", "-q", "--tb=line", "--confirm", disable="all"),
    }
    verdicts = {name: "FAIL" if run.returncode else "pass" for name, run in checks.items()}
    print(release, verdicts, file=sys.stderr)
    fixes = json.loads(status.stdout)["fixes"]
    return {f"`{fix['name']}`": fix["state"] for fix in fixes} | verdicts


def main(uv, *releases):
    columns = {release: column(uv, release) for release in releases or RELEASES}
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
