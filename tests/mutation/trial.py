"""Runs tests on a copy of the checkout, in a fork of a process that has imported stock upstream.

That import takes longer than most of the runs.
"""

import gc
import importlib
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import _livekit_hardened_hook as hook


def import_stock():
    sys.meta_path.remove(hook._finder)
    importlib.import_module("livekit.agents")
    gc.freeze()


def _in_a_fork(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def _apply_fixes(copy):
    paths = [str(copy / folder) for folder in ("livekit-agents", "tests")]
    sys.path[:0], os.environ["PYTHONPATH"] = paths, os.pathsep.join(paths)
    importlib.import_module("livekit_hardened").install()


def _trace_plans(copy):
    ran = set()

    def trace(frame, *_):
        if frame.f_code.co_name != "plan":
            return None
        ran.add((Path(frame.f_code.co_filename), frame.f_lineno))
        return trace

    sys.settrace(trace)
    _apply_fixes(copy)
    return ran


def lines_planned(copy):
    """The file and number of each line of a `plan` that runs on the installed release."""
    return _in_a_fork(_trace_plans, copy)


class _FirstFailure:
    """A pytest plugin that brings the first failure forward, and notes its id."""

    test = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """One case of every test before the second of any, and those on the real clock last."""
        cases, ranks = Counter(), {}
        for item in items:
            cases[test := (item.path, item.originalname)] += 1
            ranks[item] = (1, 0) if item.get_closest_marker("real_time") else (0, cases[test])
        items.sort(key=ranks.get)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.test = report.nodeid


def _run_pytest(copy, tests):
    os.chdir(copy)
    with (log := copy / "pytest.log").open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _apply_fixes(copy)
    failure = _FirstFailure()
    status = pytest.main(["-qx", "--tb=no", "-p", "no:cacheprovider", *map(str, tests)], [failure])
    if status and not failure.test:
        raise RuntimeError(f"pytest could not run:\n{log.read_text()}")
    return failure.test


def first_failure(copy, tests):
    """The id of the first test that fails, or None."""
    return _in_a_fork(_run_pytest, copy, tests)
