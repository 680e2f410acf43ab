"""Makes the tests independent of the project that they are run from, and leaves its own alone.

No fixture here is `autouse`: outside the root directory, pytest would give it to every test.
"""

import inspect
import logging
import warnings
from collections import defaultdict

import pytest

from livekit_hardened import registry, status
from livekit_hardened.confirm import readiness
from livekit_hardened.confirm.plumbing import (  # noqa: F401
    as_plain_function,
    deployment_variables,
    faults,
    no_internal_errors,
    pytest_configure,
    pytest_pyfunc_call,
    pytest_runtest_makereport,
    pytest_unconfigure,
)
from livekit_hardened.runtime.logs import logger

_ready = pytest.StashKey[bool]()


class FixTests(pytest.Module):
    """The file `test_<fix>.py`."""

    def collect(self):
        from livekit_hardened.confirm.support import before

        for fix in registry._FIXES:
            if self.path.stem == f"test_{fix.name}" and before(fix.offered_from or "0"):
                pytest.skip(f"{fix.name} is not offered before livekit-agents {fix.offered_from}")

        # Upstream warns of its own deprecations, and of the coroutines that its defects abandon.
        self.add_marker(pytest.mark.filterwarnings("ignore"))
        self.add_marker(pytest.mark.usefixtures("default_settings", "no_internal_errors"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, test in inspect.getmembers(self.obj, inspect.iscoroutinefunction):
                if self.funcnamefilter(name):
                    setattr(self.obj, name, as_plain_function(test))
        return super().collect()

    def funcnamefilter(self, name):
        return name.startswith("test_")


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path, parent):
    """In place of the collectors that the project's file patterns and plugins would choose."""
    yield
    if not file_path.match("test_*.py"):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if obstacle := readiness.obstacle():
            pytest.fail(obstacle, pytrace=False)
    parent.config.stash[_ready] = True
    return [FixTests.from_parent(parent, path=file_path)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Tests read the log. A fixture is too early: pytest applies `log_level` again after it."""
    caplog = item.funcargs["caplog"]
    for name in ("livekit", "livekit.agents", logger.name):
        caplog.set_level(logging.NOTSET, name)
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)


@pytest.fixture
def default_settings(monkeypatch):
    for name in deployment_variables():
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def worker_record():
    """What a worker and its jobs did. One run serves every test, since it takes seconds."""
    from livekit_hardened.confirm import worker

    return worker.run_in_a_process()


def pytest_terminal_summary(terminalreporter, config):
    """Why a fix's tests failed, were skipped, or passed without it."""
    if _ready not in config.stash:
        return
    names = defaultdict(list)
    for fix in status():
        if fix.state != "active":
            names[f"{fix.state} ({fix.reason})"].append(fix.name)
    for why, fixes in names.items():
        terminalreporter.line(f"livekit_hardened: {why}: {', '.join(fixes)}")
