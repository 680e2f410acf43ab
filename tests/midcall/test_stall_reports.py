"""What the operator and the application get from the stall watch, and what it costs."""

import asyncio
import contextvars
import dataclasses
import logging
import sys

import pytest
from livekit.agents import telemetry
from livekit.plugins.faults import ToolCall
from livekit.plugins.faults.audio import tone
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from livekit_hardened import on_stall
from livekit_hardened.runtime import metrics
from livekit_hardened.session.silence import causes
from midcall.stall_rig import Clerk, Line, recorded, words
from support import events, our_logs, python, settle

SECRET = "4111 1111 1111 1111"


@pytest.fixture
def dead_air(monkeypatch):
    return recorded(monkeypatch, metrics.DEAD_AIR)


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    telemetry.tracer.set_provider(provider)
    yield exporter
    telemetry.tracer.set_provider(trace.get_tracer_provider())


async def stuck(faults, **options):
    call = await Line(faults, [ToolCall("look_up")], **options).start()
    faults.hang("tool")
    await call.say(SECRET, wait=1)
    return call


async def test_one_warning_span_and_count_with_no_speech_in_them(
    faults, caplog, spans, monkeypatch
):
    counted = recorded(monkeypatch, metrics.STALLS)
    call = await stuck(faults)
    await settle(100)
    [stall], [warning] = call.stalls, our_logs(caplog, logging.WARNING)
    assert warning.getMessage() == (
        f"the caller has heard nothing for 10.0 s: waiting for tool 'look_up', at {stall.location}"
    )
    assert counted == [{"cause": "tool"}]
    with pytest.raises(dataclasses.FrozenInstanceError):
        stall.name = "other"

    faults.recover()
    await settle()
    assert call.replies == ["All right then."]  # nothing was cancelled
    await call.session.aclose()
    by_name = {span.name: span for span in spans.get_finished_spans()}
    span = by_name["stall"]
    assert span.parent.span_id == by_name["agent_session"].context.span_id
    assert (span.end_time - span.start_time) / 1e9 == pytest.approx(10, abs=1)
    assert span.attributes["lk.hardened.waiting_for"] == "tool 'look_up'"
    assert span.attributes["code.line.number"] == stall.location.line
    assert SECRET not in f"{stall!r} {vars(warning)} {span.to_json()}"


@pytest.mark.parametrize(
    ("text", "seconds"), [("3", 3), (' "2.5" ', 2.5), ("", 10), ("soon", 10), ("inf", None)]
)
async def test_the_timeout(faults, monkeypatch, dead_air, text, seconds):
    monkeypatch.setenv("LIVEKIT_HARDENED_STALL_TIMEOUT", text)
    call = await stuck(faults)
    await settle(99)
    assert [stall.duration for stall in call.stalls] == pytest.approx([seconds] * bool(seconds))
    faults.recover()
    await settle()
    assert dead_air == [pytest.approx(100)]


async def test_a_timeout_of_zero_reports_each_wait_once(faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_STALL_TIMEOUT", "0")
    call = await Line(faults, [words(20)]).start()
    faults.delay("llm.request", 3)
    await call.say()
    assert call.named == [("llm", "llm")]


def test_a_bad_timeout_is_refused_at_import_in_strict_mode():
    result = python("-c", "import livekit.agents", STALL_TIMEOUT="-1", STRICT="1")
    assert "LIVEKIT_HARDENED_STALL_TIMEOUT='-1' is not valid" in result.stderr
    assert result.returncode != 0


async def test_callbacks_that_raise_or_hang_harm_nothing(faults, caplog):
    def plain(stall):
        raise TypeError("plain")

    async def later(stall):
        raise ValueError("async")

    async def hangs(stall):
        await faults.at("callback")

    call, last = await stuck(faults), []
    faults.hang("callback")
    for callback in (plain, later, hangs, last.append, last.append):
        on_stall(call.session, callback)
    await settle(20)
    assert last == call.stalls != []
    assert [str(r.exc_info[1]) for r in our_logs(caplog, logging.ERROR)] == ["plain", "async"]
    faults.recover("tool")
    await settle()
    await call.session.aclose()
    assert (faults.visits("callback"), call.replies) == (1, ["All right then."])


async def test_a_callback_must_be_callable(faults):
    with pytest.raises(TypeError, match="callable"):
        on_stall(Line(faults).session, "hang up")


async def test_a_callback_runs_in_the_context_that_started_the_session(faults):
    job, seen = contextvars.ContextVar("job"), []
    job.set("ours")
    call = await Line(faults).start()
    on_stall(call.session, lambda _: seen.append(job.get()))
    job.set("another")
    faults.hang("llm.request")
    call.session.generate_reply()
    await settle(20)
    assert seen == ["ours"]
    await call.end()


async def test_callbacks_outlive_a_restart(faults):
    call = await Line(faults).start()
    faults.hang("llm.request")
    for _ in range(2):
        await call.say()
        microphone, speaker = call.session.input.audio, call.session.output.audio
        await call.session.aclose()
        call.session.input.audio, call.session.output.audio = microphone, speaker
        await call.start()
    assert call.named == [("llm", "llm")] * 2


@pytest.mark.parametrize("point", ["tool", "llm.request", "turn"])
@pytest.mark.parametrize("how", ["aclose", "shutdown"])
async def test_hanging_up_from_the_callback(faults, point, how):
    call = await Line(faults, [ToolCall("look_up")]).start()
    closes = events(call.session, "close")
    plain = lambda _: call.session.shutdown(drain=False)  # noqa: E731
    on_stall(call.session, plain if how == "shutdown" else lambda _: call.session.aclose())
    faults.hang(point)
    await call.say(wait=140)  # the stall, and then `finish`
    assert (len(call.stalls), len(closes), faults.still_open) == (1, 1, [])


@pytest.mark.own_bug
async def test_a_bug_in_naming_the_cause_loses_only_the_name(faults, monkeypatch):
    monkeypatch.setattr(causes, "find", lambda *_: 1 / 0)
    call = await stuck(faults)
    await settle(20)
    assert [stall.cause for stall in call.stalls] == ["unknown"]
    await call.end()


# The histogram


@pytest.mark.parametrize("realtime", [None, {}])
async def test_dead_air_is_recorded_once_for_each_turn(faults, dead_air, realtime):
    replies = ["Yes.", ToolCall("look_up"), "Yes.", ToolCall("announce")]
    call = Line(faults, replies, realtime=realtime)
    faults.delay("clerk.on_enter", 1)
    await call.start(Clerk(faults, greeting=lambda session: session.say("Hello.")))
    faults.delay("turn", 2)
    faults.delay("tool", 3)
    await settle(10)
    for said in ("one", "ignore me", "two", "three"):
        await call.say(said)
    await call.session.aclose()
    assert dead_air == pytest.approx([1, 2.5, 5.5, 2.5], abs=0.25)


@pytest.mark.parametrize("speaking", [False, True])
async def test_a_caller_who_hangs_up_in_the_silence_is_counted(faults, dead_air, speaking):
    call = await Line(faults).start()
    faults.hang("llm.request")
    await call.say(wait=7)
    if speaking:
        call.push(tone())
        await settle()
    await call.session.aclose()
    assert dead_air == [pytest.approx(7)]


async def test_the_silences_around_a_hello_are_one_wait(faults, dead_air):
    call = await Line(faults).start()
    faults.hang("llm.request")
    await call.say(wait=6)
    faults.delay("llm.request", 0)
    await call.say("hello?")
    assert dead_air == [pytest.approx(6.5, abs=0.25)]
    await call.end()


async def test_a_text_session_records_nothing(faults, dead_air):
    call = Line(faults)
    call.session.output.audio = None
    await call.start()
    await call.say()
    await call.session.aclose()
    assert (len(call.replies), dead_air) == (1, [])


# The cost


def our_timers():
    timers = [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()]
    return [timer for timer in timers if "Clock._on_timer" in repr(timer)]


@pytest.mark.parametrize(
    ("said", "reply"),
    [("hello", "Yes."), ("ignore me", "")]
    + [("hello", ToolCall(name)) for name in ("take_note", "research", "survey", "transfer")],
)
async def test_no_timer_is_set_while_the_call_is_idle(faults, said, reply):
    call = await Line(faults, [reply]).start()
    assert our_timers() == []
    faults.delay("turn", 1)
    await call.say(said, wait=1)
    assert len(our_timers()) == 1
    await settle(3)
    assert our_timers() == []
    await call.end()


async def test_the_watch_does_nothing_for_each_frame(faults):
    async def calls_in_a_turn():
        calls = []

        def count(frame, event, _):
            if event == "call" and "/session/silence/" in frame.f_code.co_filename:
                calls.append(frame.f_code.co_name)

        sys.setprofile(count)
        try:
            await call.say()
        finally:
            sys.setprofile(None)
        return len(calls)

    call = await Line(faults, ["Yes.", words(0.3), words(8)]).start()
    await call.say()
    assert await calls_in_a_turn() == await calls_in_a_turn() > 0
