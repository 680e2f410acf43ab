"""After any small edit to upstream, each fix either works as before or stands down."""

import compileall
import json
import os
import queue
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from livekit import agents, rtc
from livekit.plugins import faults

from livekit_hardened import status
from seams.edits import Upstream

KINDS = (
    "rename _",
    "rename the parameter",
    "add a",
    "rename the task",
    "create",
    "change the body",
)
FIXES = [fix.name for fix in status()]
SAMPLE = 4
"""Of the fixes to disable, and of each kind of edit. `SEED` changes it."""
WANTED = os.environ.get("EDITS", "")
"""`all`, or a part of the names of the edits to try, in place of a sample."""
WORKERS = min(os.cpu_count(), 4)


def shuffled(items):
    return random.Random(os.environ.get("SEED", "0")).sample(items, len(items))


def copy_upstream(folder):
    for package in (agents, rtc, faults):
        source, target = (
            Path(package.__file__).parent,
            folder.joinpath(*package.__name__.split(".")),
        )
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("resources"))
        if (source / "resources").exists():  # native libraries and sounds
            (target / "resources").symlink_to(source / "resources")
    return folder


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return [copy_upstream(tmp_path_factory.mktemp("upstream")) for _ in range(WORKERS)]


@pytest.fixture(scope="module")
def outcomes(copies):
    """Tries each (changed files, fixes to observe, set-up) in a process of its own."""
    idle = queue.Queue()
    for folder in copies:
        command = [sys.executable, Path(__file__).with_name("trial.py"), folder]
        env = os.environ | {"LIVEKIT_AGENTS_PRELOAD_LOCAL_INFERENCE": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        idle.put(subprocess.Popen(command, env=env, text=True, **pipes))

    def outcome(trial):
        worker = idle.get()
        try:
            print(json.dumps(trial, default=sorted), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(WORKERS) as pool:
        yield lambda trials: list(pool.map(outcome, trials))
    for worker in idle.queue:
        worker.communicate()


@pytest.fixture(scope="module")
def unedited(outcomes):
    return outcomes([({}, FIXES, {})])[0]


@pytest.fixture(scope="module")
def edits(copies):
    return Upstream(copies[0] / "livekit").edits()


def differences(outcome, unedited):
    if "crash" in outcome or outcome["own errors"]:
        return [outcome.get("crash") or outcome["own errors"][0]]
    results = outcome["results"].items()
    return [
        f"{fix} gives {result}" for fix, result in results if result != unedited["results"][fix]
    ]


def test_the_unedited_copy_works(unedited):
    assert (unedited["down"], unedited["own errors"]) == ({}, [])
    assert [result for result in unedited["results"].values() if "Error" in str(result)] == []
    assert unedited["results"]["job"] == [
        "job_shutdown",
        "on_session_end",
        "job_shutdown",
        "billing",
    ]


def unaided_by(disabled):
    """With no delay set, it is a kind's hedging that tells its adapter when to ask a backup."""
    return [fix for fix in FIXES if fix != disabled.replace("_hedging", "_failover")]


def test_each_fix_works_in_any_order_and_without_any_other(outcomes, unedited):
    fixes = shuffled(list(unedited["results"]))[: None if WANTED == "all" else SAMPLE]
    set_ups = [{"reverse": True}, *({"disable": fix} for fix in fixes)]
    results = outcomes([({}, unaided_by(s.get("disable", "")), s) for s in set_ups])
    assert [
        (s, d) for s, r in zip(set_ups, results, strict=True) if (d := differences(r, unedited))
    ] == []


def test_there_are_edits_of_every_kind(edits):
    names = [edit.name for edit in edits]
    assert [kind for kind in KINDS if sum(name.startswith(kind) for name in names) < 4] == []


def chosen(edits):
    if WANTED:
        return [edit for edit in edits if WANTED == "all" or WANTED in edit.name]
    edits = shuffled(edits)
    return [e for kind in KINDS for e in [e for e in edits if e.name.startswith(kind)][:SAMPLE]]


def observed(edit):
    """An edit to what most fixes share shows in a few of them."""
    return edit.fixes if WANTED else shuffled(sorted(edit.fixes))[: 2 * SAMPLE]


def test_comments_and_docstrings_change_nothing(copies, outcomes, unedited):
    [outcome] = outcomes([(Upstream(copies[0] / "livekit").with_other_prose(), FIXES, {})])
    assert (outcome.get("down"), differences(outcome, unedited)) == ({}, [])


def test_without_source_nothing_stands_down_but_a_new_body_is_noticed(tmp_path, edits):
    [new_body] = [edit for edit in edits if edit.name.endswith("body of FallbackLLMStream._run")]
    root = copy_upstream(tmp_path) / "livekit"
    for file, text in new_body.files.items():
        (root / file).write_text(text)
    compileall.compile_dir(root, legacy=True, quiet=1)
    for source in list(root.rglob("*.py")):
        source.unlink()

    program = "import livekit_hardened as h, livekit.agents as a; print(a.__file__[-4:], *(f.name"
    program += " for f in h.status() if f.needed and f.state != 'active'))"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert printed.split() == [".pyc", "llm_failover"]


def test_each_edit_is_harmless_or_noticed(edits, outcomes, unedited):
    edits = chosen(edits)
    results, problems = outcomes([(edit.files, observed(edit), {}) for edit in edits]), []
    for edit, outcome in zip(edits, results, strict=True):
        problems += [f"{edit.name}: {difference}" for difference in differences(outcome, unedited)]
        if edit.must_be_noticed and not outcome.get("down"):
            problems.append(f"{edit.name}: no fix stood down")
    print(f"{len(edits)} edits, {sum(bool(r.get('down')) for r in results)} of them noticed")
    assert not problems, "\n".join(problems)
