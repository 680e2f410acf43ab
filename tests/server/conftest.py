"""Runs each test against the real server twice: with the fixes on, and with them off."""

import functools
import subprocess

import psutil
import pytest

pytest.register_assert_rewrite("room.call")

from livekit_hardened.confirm.support import before  # noqa: E402
from room.overlap import overlapping, pytest_pyfunc_call  # noqa: E402, F401
from server.deployment import Deployment  # noqa: E402
from server.process import INTERFACE  # noqa: E402

TESTS_AT_ONCE = 8
DEPLOYMENTS = {
    "on": functools.partial(Deployment, disable=""),
    "off": functools.partial(Deployment, disable="all"),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "fixes_on: is not repeated with the fixes off")
    config.addinivalue_line("filterwarnings", "ignore:The HMAC key is")  # the development secret


def pytest_report_header():
    return subprocess.getoutput("livekit-server --version")


def pytest_generate_tests(metafunc):
    """Without the fixes, a regression test must fail an assertion, and any other must pass."""
    marker = metafunc.definition.get_closest_marker
    until = marker("regression") and marker("regression").kwargs.get("until")
    has_defect = bool(marker("regression")) and (until is None or before(until))
    fails = pytest.mark.xfail(has_defect, reason="stock", strict=True, raises=AssertionError)
    off = [] if marker("fixes_on") else [pytest.param("off", marks=fails)]
    metafunc.parametrize("fixes", ["on", *off], ids="fixes {}".format)


@pytest.fixture(autouse=True)
def each_test_has(fixes):
    """Lets `fixes` be a parameter of tests that do not take it."""


@pytest.fixture(scope="session")
def stage(request, tmp_path_factory):
    """To pytest, a function that waits for a test's result. The test itself is given a `Stage`."""
    if INTERFACE not in psutil.net_if_addrs():
        pytest.exit("tests/server needs a network of its own: run `make test-server`", returncode=1)

    def deployment_of(item):
        return DEPLOYMENTS[item.callspec.params["fixes"]]

    folder = tmp_path_factory.mktemp("server")
    with overlapping(request.session, folder, deployment_of, TESTS_AT_ONCE) as result_of:
        yield result_of
