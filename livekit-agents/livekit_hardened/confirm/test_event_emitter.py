"""Event handlers, on a session, a room or a provider."""

import functools
import random

import pytest
from livekit import rtc


@pytest.mark.regression(until="1.8.4")
@pytest.mark.parametrize("seed", range(3))
def test_handlers_run_in_registration_order(seed):
    emitter = rtc.EventEmitter()
    rng, calls, expected = random.Random(seed), [], []
    handlers = [functools.partial(lambda n: calls.append(n), n) for n in range(200)]
    for _ in range(600):
        n = rng.randrange(200)
        if rng.random() < 0.7:
            emitter.on("x", handlers[n])
            expected += [] if n in expected else [n]  # a repeated `on` keeps its place
        else:
            emitter.off("x", handlers[n])
            expected = [other for other in expected if other != n]
    emitter.emit("x")
    assert calls == expected


@pytest.mark.regression
def test_one_handlers_type_error_does_not_skip_the_others(caplog):
    emitter = rtc.EventEmitter()
    calls = []

    def handler(n):
        calls.append(n)
        raise TypeError(n)

    for n in range(3):
        emitter.on("x", functools.partial(handler, n))
    with pytest.raises(TypeError) as raised:
        emitter.emit("x")
    assert calls == [0, 1, 2]
    assert raised.value.args == (0,)
    assert [record.exc_info[1].args for record in caplog.records] == [(1,), (2,)]


@pytest.mark.regression
@pytest.mark.parametrize("as_decorator", [False, True])
def test_a_once_handler_can_be_removed(as_decorator):
    emitter = rtc.EventEmitter()
    calls = []
    emitter.once("x")(calls.append) if as_decorator else emitter.once("x", calls.append)
    emitter.off("x", calls.append)
    emitter.emit("x", 1)
    assert calls == []
