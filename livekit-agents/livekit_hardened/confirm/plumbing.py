"""Hooks and fixtures for these tests and a checkout's. A `conftest.py` imports the ones it uses.

It imports nothing from livekit until a test runs, so that a missing package can be reported.
"""

import contextlib
import functools
import gc
import inspect
import logging
import os

import pytest

from livekit_hardened.runtime.settings import DISABLE, ONLY

MARKERS = [
    "regression(until=None): fails on stock upstream, on releases before `until` if given",
    "own_bug: plants an error in this package, which is then expected in the log",
    "real_time: runs on the real clock, for threads, sockets and child processes",
]


def deployment_variables():
    """Credentials dial LiveKit Cloud, limits change the results, and metrics would raise alerts."""
    prefixes = ("LIVEKIT_", "PROMETHEUS_MULTIPROC_DIR")
    return [
        name for name in os.environ if name.startswith(prefixes) and name not in (DISABLE, ONLY)
    ]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_unconfigure():
    logging.disable()  # or asyncio logs the scripted failures as the process exits


@contextlib.contextmanager
def garbage_kept():
    """For code that calls `ast.parse`, as pytest and Hypothesis do to describe a failure.

    Collecting a leftover coroutine there can format a traceback, which parses source too. Some
    Python 3.11 and 3.12 releases answer that with a SystemError.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    with garbage_kept():
        return (yield)


def as_plain_function(test):
    """In their `auto` modes, pytest-asyncio and anyio would run an async test in real time."""

    @functools.wraps(test)
    def plain(*args, **kwargs):
        return test(*args, **kwargs)

    plain.async_test = test
    return plain


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an async test on virtual time, unless it is marked as pytest-asyncio's."""
    test = pyfuncitem.obj
    if hasattr(test, "async_test"):
        test = test.async_test
    elif not inspect.iscoroutinefunction(test) or pyfuncitem.get_closest_marker("asyncio"):
        return None
    from livekit.plugins.faults import run

    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def main():
        try:
            await test(**arguments)
        finally:
            if "faults" in arguments:
                arguments["faults"].recover()

    if pyfuncitem.get_closest_marker("real_time"):
        run(main(), timeout=120, virtual_time=False)
    else:
        run(main(), timeout=100_000)
    return True


@pytest.fixture
def faults():
    from livekit.plugins.faults import Faults

    return Faults()


@pytest.fixture
def no_internal_errors(request, caplog):
    """Our own bugs are logged and survived, so without this a test would pass over them."""
    yield
    if not request.node.get_closest_marker("own_bug"):
        logged = [record.getMessage() for record in caplog.get_records("call")]
        assert [message for message in logged if message.startswith("internal error")] == []
