"""When a provider is asked a second time, and how often."""

import random

import pytest
from livekit.plugins import faults as fakes

from livekit_hardened.providers.pace import Pace, pace_of


def extra_requests(waits):
    pace, count = Pace("llm"), 0
    for wait in waits:
        count += wait > pace.delay(10) and pace.take_extra()
        pace.note_answer(wait)
    return count


@pytest.mark.parametrize("seed", range(20))
def test_a_model_that_always_thinks_for_long_costs_one_extra_request(seed):
    chance = random.Random(seed)
    assert extra_requests(chance.uniform(2.5, 9) for _ in range(40)) == 1


@pytest.mark.parametrize("slow_share", [0.01, 0.05, 0.09, 0.3])
def test_extra_requests_stay_under_three_percent(slow_share):
    chance = random.Random(0)
    waits = [6 if chance.random() < slow_share else 0.6 for _ in range(1000)]
    assert 0 < extra_requests(waits) < 30


def test_the_delay_follows_the_provider_and_a_raised_timeout():
    pace = Pace("llm")
    assert [pace.delay(timeout) for timeout in (1, 10, 30)] == [2, 2, 22]
    pace.note_answer(4)
    assert pace.delay(10) == 5
    for _ in range(10):
        pace.note_answer(0.5)
    assert pace.delay(10) == 2


def test_what_is_learned_stays_with_its_event_loop():
    delays = []

    async def call():
        delays.append(pace_of("llm", fakes.LLM(fakes.Faults())).delay(10))
        pace_of("llm", fakes.LLM(fakes.Faults())).note_answer(8)
        delays.append(pace_of("llm", fakes.LLM(fakes.Faults())).delay(10))

    fakes.run(call())
    fakes.run(call())
    assert delays == [2, 10, 2, 10]
