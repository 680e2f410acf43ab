"""A socket that was still connecting when its pool closed."""

import asyncio

import pytest

from livekit_hardened.confirm.socket_pool import pool_of
from support import reached, settle


@pytest.mark.regression
async def test_it_is_closed_although_its_request_fails(faults):
    pool = pool_of(faults)

    async def use():
        async with pool.connection(timeout=10):
            raise ConnectionError

    faults.delay("handshake", 1)
    using = asyncio.gather(use(), return_exceptions=True)
    await reached(faults, "handshake")
    await pool.aclose()
    [outcome] = await using
    await settle()
    assert (type(outcome), faults.still_open) == (ConnectionError, [])
