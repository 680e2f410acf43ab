"""The connection pool, when its sockets are slow but healthy."""

import asyncio

import pytest

from livekit_hardened.confirm.socket_pool import pool_of
from support import reached, settle


@pytest.mark.parametrize("budget", ["0", "5"])
@pytest.mark.parametrize("seconds", [0.2, 30])
async def test_a_slow_socket_closes_whatever_the_sessions_budget(
    faults, monkeypatch, budget, seconds
):
    monkeypatch.setenv("LIVEKIT_HARDENED_CLOSE_TIMEOUT", budget)
    pool = pool_of(faults)
    faults.delay("close", seconds)
    pool.remove(await pool.get(timeout=1))
    await pool.get(timeout=1)
    await pool.aclose()
    await settle(seconds)
    assert (faults.visits("close"), faults.still_open) == (2, [])


async def test_a_healthy_pool_reuses_sockets_and_finishes_slow_closes(faults):
    pool = pool_of(faults)
    faults.delay("close", 30)
    for _ in range(2):  # a closed pool can be used again
        async with pool.connection(timeout=1) as first:
            pass
        async with pool.connection(timeout=1) as second:
            assert first == second
        await pool.aclose()
        assert faults.still_open == []


async def test_a_request_that_is_connecting_when_the_pool_closes_still_gets_its_socket(faults):
    pool = pool_of(faults)
    faults.delay("handshake", 1)
    getting = asyncio.gather(pool.get(timeout=10), return_exceptions=True)
    await reached(faults, "handshake")
    await pool.aclose()
    [socket] = await getting
    await settle()
    assert (isinstance(socket, Exception), faults.still_open) == (False, ["socket"])
