"""Writes patching/record.json, from each supported release in turn.

Usage: main.py UV PYTHON [OTHER_PYTHON ...]. PYTHON's environment is changed to each release.
The digests of replaced bodies are added to, for PYTHON and the others, and never dropped.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import install
from layout import PACKAGE, imported_closure
from livekit_hardened import registry
from livekit_hardened.patching import record
from matrix import RELEASES

PACKAGES = ("livekit.agents", "livekit.rtc")
HERE = Path(__file__).parent


def ask(python, script, question=None):
    command = [python, HERE / script]
    return json.loads(subprocess.check_output(command, input=json.dumps(question), text=True))


def switch_to(uv, python, release):
    print(release, file=sys.stderr)
    if install.main(uv, python, "livekit-agents[mcp]", f"livekit-agents=={release}"):
        sys.exit(f"{release} could not be installed")


def latest_run(releases):
    """The first and last of the newest unbroken run."""
    first = last = RELEASES.index(releases[-1])
    while first and RELEASES[first - 1] in releases:
        first -= 1
    return [RELEASES[first], RELEASES[last]]


def dotted(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def files_of(package, found):
    folder = f"/{package.replace('.', '/')}/"
    return sorted({f.partition(folder)[2] for each in found for f in each["files"] if folder in f})


def main(uv, python, *other_pythons):
    usage = defaultdict(set)
    for release in (RELEASES[-1], RELEASES[0]):
        switch_to(uv, python, release)
        for module, facts in ask(python, "usage.py").items():
            usage[module.removeprefix("livekit_hardened.")].update(facts)

    found, packages = {}, {}
    with tempfile.TemporaryDirectory() as copies:
        for release in RELEASES:
            switch_to(uv, python, release)
            found[release] = ask(python, "probe.py", sorted(set().union(*usage.values())))
            installed = found[release]["files"][0].rpartition("/livekit/")[0]
            for package in PACKAGES:  # which files matter is known only at the end
                parts, no_data = package.split("."), shutil.ignore_patterns("resources", "*.pyc")
                shutil.copytree(
                    Path(installed, *parts), Path(copies, release, package), ignore=no_data
                )
        for package in PACKAGES:
            files = files_of(package, found.values())
            prints = {record.fingerprint(Path(copies, r, package), files) for r in RELEASES}
            packages[package] = {"files": files, "fingerprints": sorted(prints)}

    for fact in {fact for each in found.values() for fact in each["tasks"]}:
        if ".voice." in fact:
            usage["session.ownership"].add(fact)
    held = {release: {*each["facts"], *each["tasks"]} for release, each in found.items()}
    facts = defaultdict(dict)
    for module, candidates in usage.items():
        for fact in sorted(candidates):
            if releases := [release for release in RELEASES if fact in held[release]]:
                facts[module][fact] = latest_run(releases)

    bodies = {tuple(body) for each in found.values() for body in each["bodies"]}
    digests = {label: set(record.RECORD["bodies"].get(label, ())) for label, *_ in bodies}
    for compiler in (python, *other_pythons):
        for label, digest in ask(compiler, "digests.py", sorted(bodies)):
            digests[label].add(digest)

    closures = {fix.name: imported_closure(f"fixes.{fix.name}") for fix in registry._FIXES}
    write(
        releases=RELEASES,
        packages=packages,
        fixes={fix: sorted(facts.keys() & map(dotted, paths)) for fix, paths in closures.items()},
        facts=dict(sorted(facts.items())),
        bodies={label: sorted(digests[label]) for label in sorted(digests)},
    )


def write(**content):
    """With each list on one line, so that a diff shows what has changed."""

    def text(value, indent):
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"{indent} {json.dumps(k)}: {text(v, indent + ' ')}" for k, v in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    (PACKAGE / "patching/record.json").write_text(text(content, "") + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
