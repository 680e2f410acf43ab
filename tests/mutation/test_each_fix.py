"""Each fix's file notices the absence of that fix, whatever the others make up for."""

import pytest

from livekit_hardened import status
from package.results import fixes_that_failed
from support import python


@pytest.mark.parametrize("fix", status(), ids=lambda fix: fix.name)
def test_disabling_one_fix_fails_its_tests(fix, tmp_path):
    if not fix.needed:
        pytest.skip(fix.reason)
    command = ["-m", "pytest", "-x", "--pyargs", "livekit_hardened", "-k", f"test_{fix.name}.py"]
    result = python(*command, cwd=tmp_path, DISABLE=fix.name)
    assert fixes_that_failed(result) == {fix.name}, result.stdout
    assert "AssertionError" in result.stdout
