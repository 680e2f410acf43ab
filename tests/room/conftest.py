"""Gives each test a stage with the stand-in server."""

import socket

import psutil
import pytest

pytest.register_assert_rewrite("room.call")

from room.cloud import RoomCloud  # noqa: E402
from room.overlap import overlapping, pytest_pyfunc_call  # noqa: E402, F401

TESTS_AT_ONCE = 4  # a starved server looks like a bad network


def has_usable_interface():
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup} - {"lo"}
    return any(
        name in up and address.family == socket.AF_INET
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
    )


@pytest.fixture(scope="session")
def stage(request, tmp_path_factory):
    """To pytest, a function that waits for a test's result. The test itself is given a `Stage`."""
    if not has_usable_interface():
        pytest.exit(
            "tests/room needs a network interface other than lo that is up and has an IPv4 "
            "address: connect one, or run `tests/server/isolated make test-room`",
            returncode=1,
        )
    folder = tmp_path_factory.mktemp("room")
    with overlapping(request.session, folder, lambda _: RoomCloud, TESTS_AT_ONCE) as result_of:
        yield result_of
