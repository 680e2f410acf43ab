"""The connection pool and the STT stream adapter."""

import asyncio
import itertools
import logging

import pytest
from livekit.agents import APIConnectionError, APIConnectOptions, stt, utils
from livekit.plugins import faults as fakes

from support import ends_within, events, other_tasks, our_logs, reached, settle

regression = pytest.mark.regression


def pool_of(faults):
    numbers = itertools.count()

    async def connect(timeout):
        await faults.at("handshake")
        faults.opened["socket"] += 1
        return next(numbers)

    async def close(socket):
        await faults.at("close")
        faults.closed["socket"] += 1

    return utils.ConnectionPool(connect_cb=connect, close_cb=close)


@regression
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


@regression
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
    assert faults.still_open == []
    assert [type(outcome) for outcome in outcomes] == [APIConnectionError] * 2


async def test_a_healthy_pool_reuses_sockets_and_finishes_slow_closes(faults):
    pool = pool_of(faults)
    faults.delay("close", 3)
    for _ in range(2):  # a closed pool can be used again
        async with pool.connection(timeout=1) as first:
            pass
        async with pool.connection(timeout=1) as second:
            assert first == second
        await pool.aclose()
        assert faults.still_open == []


def adapted(faults):
    return stt.StreamAdapter(stt=fakes.STT(faults, streaming=False), vad=fakes.VAD(faults))


@regression
async def test_usage_is_counted_once(faults):
    adapter = adapted(faults)
    metrics = events(adapter, "metrics_collected")
    event = await adapter.recognize(fakes.speech("hello"))
    await settle()
    assert (event.alternatives[0].text, len(metrics)) == ("hello", 1)


@regression
async def test_retries_do_not_multiply(faults):
    adapter = adapted(faults)
    errors = events(adapter, "error")
    faults.fail("stt.recognize")
    with pytest.raises(APIConnectionError):
        await adapter.recognize(fakes.speech("hello"), conn_options=APIConnectOptions(max_retry=2))
    assert faults.visits("stt.recognize") == 3
    assert [error.recoverable for error in errors] == [False]
