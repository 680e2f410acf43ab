"""These tests share their hooks and fixtures with those in the package.

In a checkout, `pytest --pyargs livekit_hardened` loads this file too, with only pytest installed.
"""

import ast
import contextlib
import os

import pytest

from livekit_hardened.confirm.plumbing import (  # noqa: F401
    deployment_variables,
    faults,
    garbage_kept,
    no_internal_errors,
    pytest_configure,
    pytest_pyfunc_call,
    pytest_unconfigure,
)

pytest.register_assert_rewrite("teardown.contract")

with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

ast.parse = garbage_kept()(ast.parse)

for name in deployment_variables():
    del os.environ[name]


@pytest.fixture(autouse=True)
def check_every_test(request):
    request.getfixturevalue("no_internal_errors")
