"""Budgets, from the environment and from arguments."""

import asyncio
import dataclasses
import math

import pytest

from livekit_hardened import TeardownBudget, set_teardown_budget
from support import now, our_logs
from teardown.sites import Phone


async def seconds_until_forced(faults, budget=None):
    phone = Phone(faults)
    await phone.start()
    if budget:
        set_teardown_budget(phone.session, budget)
    faults.delay("vad.close", 100)
    began, seen = now(), []
    phone.session.on("close", lambda: seen.append(now() - began))
    await phone.session.aclose()
    return seen[0]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("7", 7), (" 7.5\r\n", 7.5), ('"7"', 7), ("", 21), ("  ", 21), ("0", 0), (" INF ", 101)],
)
async def test_the_drain_timeout_as_people_type_it(faults, monkeypatch, text, seconds):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", text)
    assert await seconds_until_forced(faults) == pytest.approx(seconds, abs=1.1)


@pytest.mark.parametrize("text", ["abc", "-2", "NaN", "7 s", "7,5"])
async def test_a_bad_timeout_warns_once_and_never_breaks_a_close(faults, monkeypatch, caplog, text):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", text)
    monkeypatch.setenv("LIVEKIT_HARDENED_STRICT", "1")
    for _ in range(2):
        assert await seconds_until_forced(faults) == pytest.approx(21, abs=1.1)
    [warning] = [r for r in our_logs(caplog) if "LIVEKIT_HARDENED_DRAIN_TIMEOUT" in r.getMessage()]
    assert "it accepts seconds" in warning.getMessage()


async def test_a_sessions_budget_wins_over_the_environment(faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", "7")
    assert await seconds_until_forced(faults, TeardownBudget(3, 1)) == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize("field", ["drain", "close", "finish"])
@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("5", TypeError), (None, TypeError)],
)
def test_a_bad_argument_raises(field, value, error):
    with pytest.raises(error, match=field):
        TeardownBudget(**{field: value})


async def test_a_budget_must_be_a_budget(faults):
    with pytest.raises(TypeError, match="TeardownBudget"):
        set_teardown_budget(Phone(faults).session, 5)


def test_finish_follows_a_given_drain():
    assert TeardownBudget().finish == TeardownBudget(close=1).finish == 120
    assert TeardownBudget(20).finish == 20
    assert dataclasses.replace(TeardownBudget(), drain=8).finish == 8
    assert dataclasses.replace(TeardownBudget(8, finish=30), drain=9).finish == 30


@pytest.mark.parametrize(
    ("drain", "finish", "seconds"),
    [
        ("", "", 120),
        ("7", "", 7),
        ("7", ' "30.5" ', 30.5),
        ("", "soon", 120),
        ("abc", "", 120),
        ("7", "2", 7),
    ],
)
async def test_when_a_hook_is_cancelled(faults, monkeypatch, drain, finish, seconds):
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", drain)
    monkeypatch.setenv("LIVEKIT_HARDENED_FINISH_TIMEOUT", finish)
    phone, ended = Phone(faults), []

    async def wait_for_ever():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(now())

    faults.call("agent.on_exit", wait_for_ever)
    await phone.start()
    began = now()
    await phone.session.aclose()
    assert ended == [pytest.approx(began + seconds, abs=0.01)]
