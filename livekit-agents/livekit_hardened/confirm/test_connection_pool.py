"""The pool in which plugins keep their WebSockets."""

import asyncio
import logging

import pytest

from livekit_hardened.confirm.socket_pool import pool_of
from livekit_hardened.confirm.support import (
    ends_within,
    other_tasks,
    our_logs,
    reached,
    settle,
)


@pytest.mark.regression
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_a_dead_socket_that_hangs_on_close_blocks_nothing(faults, fault, caplog):
    pool = pool_of(faults)
    pool.remove(await pool.get(timeout=1))
    getattr(faults, fault)("close", times=1)
    assert await ends_within(0.1, pool.get(timeout=1)) == 1
    await ends_within(5.1, pool.aclose())
    assert faults.still_open == ["socket"]
    assert len(other_tasks()) == 1
    await settle(60)
    assert len(other_tasks()) == (fault != "hang")
    [warning] = our_logs(caplog, logging.WARNING)
    assert "close of a pooled connection did not finish in time" in warning.getMessage()


@pytest.mark.regression
async def test_aclose_during_a_handshake_leaks_no_socket(faults):
    pool = pool_of(faults)

    async def use():
        async with pool.connection(timeout=10):
            pass

    faults.delay("handshake", 1)
    users = asyncio.gather(use(), use(), return_exceptions=True)
    await reached(faults, "handshake")
    await pool.aclose()
    outcomes = await users
    await settle()
    assert (outcomes, faults.still_open) == ([None, None], [])
