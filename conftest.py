"""Implements `--confirm`, for the tests in the package and those in tests/.

In a checkout, `pytest --pyargs livekit_hardened` loads this file too, with only pytest installed.
"""

import os

import pytest


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("asyncio"):  # or pytest warns that it does not know them
        for name in ("asyncio_mode", "asyncio_default_fixture_loop_scope"):
            parser.addini(name, "for pytest-asyncio")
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
    from livekit_hardened.confirm.support import before

    config.hook.pytest_deselected(
        items=[item for item in items if not item.get_closest_marker("regression")]
    )
    items[:] = [item for item in items if item.get_closest_marker("regression")]
    for item in items:
        until = item.get_closest_marker("regression").kwargs.get("until")
        if until is None or before(until):
            # Only a failed assertion counts: an error, or a fault never reached, proves nothing.
            item.add_marker(pytest.mark.xfail(strict=True, raises=AssertionError))
