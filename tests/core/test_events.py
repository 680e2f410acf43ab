import gc
import weakref

import pytest
from livekit import rtc

regression = pytest.mark.regression


@pytest.fixture
def emitter():
    return rtc.EventEmitter()


def test_other_errors_are_logged(emitter, caplog):
    calls = []
    emitter.on("x", lambda: 1 / 0)
    emitter.on("x", lambda: calls.append("ran"))
    emitter.emit("x")
    assert calls == ["ran"]
    assert caplog.records[0].exc_info[0] is ZeroDivisionError


@pytest.mark.parametrize("register", ["on", pytest.param("once", marks=regression)])
def test_arguments_are_trimmed_to_what_the_handler_takes(emitter, register):
    calls = []

    class Listener:
        def method(self, a):
            calls.append(("method", a))

    for handler in (
        lambda: calls.append(("none",)),
        lambda a, /, b=0, *, c=0: calls.append(("two", a, b, c)),
        lambda *args: calls.append(("all", *args)),
        Listener().method,
    ):
        getattr(emitter, register)("x", handler)
    try:
        emitter.emit("x", 1, 2, 3)
    except TypeError as error:
        raise AssertionError("a handler got too many arguments") from error
    assert sorted(calls) == [("all", 1, 2, 3), ("method", 1), ("none",), ("two", 1, 2, 0)]


def test_off_removes_what_once_returned_and_no_more(emitter):
    calls = []
    first = emitter.once("x", calls.append)
    emitter.once("x", calls.append)
    emitter.off("x", first)
    emitter.emit("x", 1)
    emitter.emit("x", 2)
    assert calls == [1]


def test_once_firing_leaves_an_on_of_the_same_function(emitter):
    calls = []
    emitter.on("x", calls.append)
    emitter.once("x", calls.append)
    emitter.emit("x", 1)
    emitter.emit("x", 2)
    assert calls == [1, 1, 2]


def test_once_fires_once_under_a_nested_emit(emitter):
    calls = []
    emitter.once("x", lambda: emitter.emit("x"))
    emitter.once("x", lambda: calls.append("fired"))
    emitter.emit("x")
    assert calls == ["fired"]


def test_a_fired_once_handler_is_let_go(emitter):
    def handler():
        pass

    alive = weakref.ref(handler)
    emitter.once("x", handler)
    del handler
    emitter.emit("x")
    gc.collect()
    assert alive() is None


def test_changes_during_an_emit_apply_to_the_next(emitter):
    calls = []

    def swap():
        emitter.off("x", calls.append)
        emitter.on("x", late)

    def late():
        calls.append("late")

    emitter.on("x", swap)
    emitter.on("x", calls.append)
    emitter.emit("x", 1)
    emitter.emit("x", 2)
    assert calls == [1, "late"]


@regression
def test_once_logs_an_async_handler(emitter, caplog):
    async def save():
        pass

    emitter.once("x", save)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "save" in caplog.text


def test_on_still_refuses_an_async_handler(emitter):
    async def save():
        pass

    with pytest.raises(ValueError, match="async"):
        emitter.on("x", save)
