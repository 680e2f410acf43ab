"""Runs async tests on virtual time, and implements `--confirm`."""

import gc
import inspect
import logging
import os

import pytest
from hypothesis import settings
from livekit.plugins.faults import Faults, run

pytest.register_assert_rewrite("support", "teardown.contract")

from support import before  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# With credentials in the environment, upstream's defaults would dial LiveKit Cloud.
for name in ("LIVEKIT_URL", "LIVEKIT_API_KEY", "LIVEKIT_API_SECRET", "LIVEKIT_OBSERVABILITY_URL"):
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption(
        "--confirm",
        action="store_true",
        help="with the fixes disabled: each regression test must fail where its defect exists",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("confirm"):
        return
    if os.environ.get("LIVEKIT_HARDENED_DISABLE") != "all":
        raise pytest.UsageError("--confirm needs LIVEKIT_HARDENED_DISABLE=all; run `make confirm`")
    config.hook.pytest_deselected(
        items=[item for item in items if not item.get_closest_marker("regression")]
    )
    items[:] = [item for item in items if item.get_closest_marker("regression")]
    for item in items:
        until = item.get_closest_marker("regression").kwargs.get("until")
        if until is None or before(until):
            # Only a failed assertion counts: an error, or a fault never reached, proves nothing.
            item.add_marker(pytest.mark.xfail(strict=True, raises=AssertionError))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    # Collecting a leftover coroutine can format a traceback inside pytest's own `ast.parse`,
    # which some Python 3.11 and 3.12 releases answer with a SystemError.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_unconfigure():
    logging.disable()  # or asyncio logs the tests' scripted failures as the process exits


@pytest.fixture(autouse=True)
def no_internal_errors(request, caplog):
    """Our own bugs are logged and survived, so without this a test would pass over them."""
    yield
    if not request.node.get_closest_marker("own_bug"):
        logged = [record.getMessage() for record in caplog.get_records("call")]
        assert [message for message in logged if message.startswith("internal error")] == []


@pytest.fixture
def faults():
    return Faults()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}

    async def main():
        try:
            await pyfuncitem.obj(**arguments)
        finally:
            if "faults" in arguments:
                arguments["faults"].recover()

    if pyfuncitem.get_closest_marker("real_time"):
        run(main(), timeout=120, virtual_time=False)
    else:
        run(main(), timeout=100_000)
    return True
