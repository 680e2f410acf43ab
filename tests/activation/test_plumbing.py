"""Which loop an async test gets."""

import asyncio
import time

import pytest

from support import now


async def test_an_unmarked_test_runs_on_virtual_time():
    await asyncio.sleep(3600)
    assert now() == pytest.approx(3600)


@pytest.mark.asyncio
async def test_a_marked_test_is_left_to_pytest_asyncio():
    assert now() == pytest.approx(time.monotonic(), abs=60)
