"""A provider that is unusually silent is asked a second time, with no adapter and no setting."""

import asyncio
import functools
import math
import random
import time
import types

import pytest
from livekit.agents import (
    Agent,
    APIConnectionError,
    APIConnectOptions,
    APIError,
    APIStatusError,
    function_tool,
    llm,
    tts,
)
from livekit.plugins import faults as fakes

from call_rig import CallRig, said
from failover.rigs import Rig, model
from livekit_hardened.runtime import metrics
from support import ends_within, events, now, other_tasks, settle

regression = pytest.mark.regression
REPLY = "We open at nine. We close at five."


class Lone:
    """One provider, behind one interface for each kind of request."""

    def __init__(self, faults, kind, path, *, own_class=False):
        self.kind, self.path, self.point = kind, path, f"{kind}.{path}"
        cls = fakes.LLM if kind == "llm" else fakes.TTS
        self.provider = (type("Own", (cls,), {}) if own_class else cls)(faults)
        self.errors = events(self.provider, "error")
        self.metrics = events(self.provider, "metrics_collected")

    def open(self, **options):
        options = {"conn_options": APIConnectOptions(**options)}
        if self.kind == "llm":
            return self.provider.chat(chat_ctx=llm.ChatContext.empty(), **options)
        if self.path == "synthesize":
            return self.provider.synthesize("one two three", **options)
        stream = self.provider.stream(**options)
        stream.push_text("one two three")
        stream.end_input()
        return stream

    async def seconds(self, **options):
        """Until the answer has come, whole and once."""
        began = now()
        async with self.open(**options) as stream:
            outputs = [output async for output in stream]
        if self.kind == "llm":
            assert "".join(chunk.delta.content for chunk in outputs) == "All right then."
        else:
            assert sum(a.frame.duration for a in outputs) == pytest.approx(0.3, abs=0.03)
        return round(now() - began, 2)


@pytest.fixture(params=["llm.request", "tts.stream", "tts.synthesize"])
def lone(request, faults):
    return Lone(faults, *request.param.split("."))


def in_turn(faults, point, *steps):
    """Each visit waits for so many seconds, or raises an error. Later ones pass."""
    steps = iter(steps)

    async def step():
        if isinstance(what := next(steps, 0), Exception):
            raise what
        await asyncio.sleep(what)

    faults.call(point, step)


@regression
@pytest.mark.parametrize("fault", ["hang", "swallow_cancellation"])
async def test_one_stuck_request_costs_two_seconds(faults, lone, fault, monkeypatch):
    counted = []
    monkeypatch.setattr(metrics, "sinks", (lambda *record: counted.append(record),))
    getattr(faults, fault)(lone.point, times=1)
    assert await ends_within(3, lone.seconds()) == 2
    assert counted == [(metrics.EXTRA_REQUESTS, 1, {"kind": lone.kind})]
    faults.recover()
    await settle()
    assert (lone.errors, faults.still_open, other_tasks()) == ([], [], set())
    assert [m.cancelled for m in lone.metrics] == [True] * (lone.kind == "tts") + [False]
    assert min(getattr(m, "ttft" if lone.kind == "llm" else "ttfb") for m in lone.metrics) >= 0


@regression
@pytest.mark.parametrize("second", [1000, APIStatusError("busy", status_code=429), KeyError()])
async def test_a_slow_answer_is_kept_and_the_second_request_goes_quietly(faults, lone, second):
    in_turn(faults, lone.point, 3, second)
    assert await lone.seconds() == 3
    await settle()
    assert (faults.visits(lone.point), lone.errors, other_tasks()) == (2, [], set())
    assert [m.cancelled for m in lone.metrics].count(False) == 1
    assert all(getattr(m, "ttfb", 0) >= 0 for m in lone.metrics)


@regression
async def test_an_interruption_ends_both_requests(faults, lone):
    faults.hang(lone.point)
    async with lone.open():
        await settle(3)
    await settle(0.01)
    assert (faults.visits(lone.point), faults.still_open, other_tasks()) == (2, [], set())


async def test_a_request_that_is_being_closed_is_not_asked_again(faults, lone):
    faults.swallow_cancellation(lone.point)
    stream = lone.open()
    await settle(1)
    closing = asyncio.create_task(stream.aclose())
    await settle(10)
    faults.recover()
    await closing
    assert faults.visits(lone.point) == 1


async def test_errors_get_stocks_retries_and_no_more(faults, lone):
    faults.fail(lone.point)
    with pytest.raises(APIError):
        await lone.seconds()
    assert faults.visits(lone.point) == 4
    assert [error.recoverable for error in lone.errors] == [True, True, True, False]


@regression
async def test_an_error_after_the_second_request_has_won_reaches_the_consumer(faults, lone):
    async def die():
        await settle(0.5)
        raise APIConnectionError(retryable=False)

    faults.hang(lone.point, times=1)
    faults.call("llm.chunk" if lone.kind == "llm" else "tts.frame", die)
    with pytest.raises(APIConnectionError):
        await ends_within(3, lone.seconds(max_retry=0))
    assert [error.recoverable for error in lone.errors] == [False]


@pytest.mark.parametrize("why", ["its own class", "inf", "a raised timeout"])
async def test_it_is_asked_once(faults, lone, why, monkeypatch):
    lone = Lone(faults, lone.kind, lone.path, own_class=why == "its own class")
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "inf" if why == "inf" else "")
    faults.delay(lone.point, 9)
    assert await lone.seconds(timeout=20 if why == "a raised timeout" else 10) == 9
    assert faults.visits(lone.point) == 1


async def test_nor_is_a_model_with_tools_of_its_own_asked_again(faults):
    faults.delay("llm.request", 9)
    tools = [type("Search", (llm.ProviderTool,), {})(id="search")]
    await fakes.LLM(faults).chat(chat_ctx=llm.ChatContext.empty(), tools=tools).collect()
    assert faults.visits("llm.request") == 1


@pytest.mark.parametrize(
    ("extra", "visits"),
    [({"extra_body": {"mcp_servers": ["bank"]}}, 1), ({"tools": ["search"]}, 1), ({}, 2)],
)
async def test_options_that_a_plugin_keeps_in_a_closure_count_too(faults, extra, visits):
    in_turn(faults, "llm.request", 9)
    stream = fakes.LLM(faults).chat(chat_ctx=llm.ChatContext.empty())
    stream._create_anthropic_stream = lambda: extra
    await stream.collect()
    assert faults.visits("llm.request") == visits


async def test_nor_a_stream_of_the_applications_that_names_an_official_model(faults):
    class Graph(llm.LLMStream):
        async def _run(self):
            await faults.at("payment")

    faults.delay("payment", 9)
    options = {"chat_ctx": llm.ChatContext.empty(), "conn_options": APIConnectOptions()}
    await Graph(fakes.LLM(faults), tools=[], **options).collect()
    assert faults.visits("payment") == 1


async def test_nor_a_stream_with_a_wrapper_on_a_method(faults):
    """The wrapper would run the first stream again, which would then give its answer twice."""
    in_turn(faults, "llm.request", 2.5, 0.5)
    stream = fakes.LLM(faults).chat(chat_ctx=llm.ChatContext.empty())
    stream._run = functools.partial(stream._run)
    assert ((await stream.collect()).text, faults.visits("llm.request")) == ("All right then.", 1)


@regression
@pytest.mark.parametrize("how", ["a new message", "new content", "in place"])
async def test_the_second_request_has_the_context_as_the_first_had_it(faults, how, monkeypatch):
    context, sent = llm.ChatContext.empty(), []
    message = context.add_message(role="user", content="card XXXX")
    in_turn(faults, "llm.request", 9)
    stream = fakes.LLM(faults).chat(chat_ctx=context)
    run = type(stream)._run

    async def send(self):
        sent.append(said(self.chat_ctx))
        await run(self)

    monkeypatch.setattr(type(stream), "_run", send)
    await settle(1)
    if how == "a new message":
        context.add_message(role="user", content="card 4111")
    elif how == "new content":
        message.content = ["card 4111"]
    else:
        message.content[0] = "card 4111"
    await stream.collect()
    assert sent == [["card XXXX"]] * 2


async def test_a_voice_whose_options_have_changed_is_not_asked_again(faults):
    lone = Lone(faults, "tts", "stream")
    lone.provider._opts = options = types.SimpleNamespace(voice="Ann")
    asyncio.get_running_loop().call_later(1, setattr, options, "voice", "Bob")
    in_turn(faults, lone.point, 9)
    assert await lone.seconds() == 9


async def test_nor_one_that_is_receiving(faults):
    async def reason():
        for _ in range(20):
            await settle(0.4)

    faults.call("llm.request", reason)
    assert await Lone(faults, "llm", "request").seconds() == 8
    assert faults.visits("llm.request") == 1


async def test_nor_a_voice_that_is_waiting_for_its_text(faults):
    async with fakes.TTS(faults).stream() as stream:
        for text in ("One. Two", " three."):
            stream.push_text(text)
            await settle(9)
        stream.end_input()
        assert [audio async for audio in stream]
    assert faults.opened["tts"] == 1


async def test_nor_one_whose_text_has_only_just_ended(faults):
    faults.delay("tts.stream", 1.5)
    async with fakes.TTS(faults).stream() as stream:
        stream.push_text("One two")
        await settle(0.1)
        stream._mark_started()  # as a plugin that sends each word does
        await settle(3.8)
        stream.end_input()
        assert [audio async for audio in stream]
    assert faults.opened["tts"] == 1


@regression
async def test_silence_counts_from_a_first_sentence_that_comes_late(faults):
    async with fakes.TTS(faults).stream() as stream:
        await settle(5)
        stream.push_text("One two. Three")
        stream._mark_started()  # as a plugin that sends each sentence does
        await settle(1.9)
        assert faults.opened["tts"] == 1
        await settle(0.2)
        assert faults.opened["tts"] == 2


@pytest.mark.real_time
async def test_nor_one_whose_answer_came_while_the_loop_was_blocked(faults, monkeypatch):
    async def answer_late():
        await asyncio.sleep(0.15)
        await asyncio.sleep(0)

    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "0.2")
    faults.call("tts.synthesize", answer_late)
    asyncio.get_running_loop().call_later(0.1, time.sleep, 0.4)
    await Lone(faults, "tts", "synthesize").seconds()
    assert faults.opened["tts"] == 1


@regression
async def test_a_provider_that_is_always_slow_costs_one_request_and_is_still_guarded(faults, lone):
    faults.delay(lone.point, 4)
    assert [await lone.seconds() for _ in range(25)] == [4] * 25
    assert faults.visits(lone.point) == 26
    in_turn(faults, lone.point, 1000, 4)
    assert await lone.seconds() == 5 + 4


async def test_healthy_traffic_has_under_three_percent_of_extra_requests(faults):
    chance, lone = random.Random(0), Lone(faults, "llm", "request")
    spread = math.log(1.9 / 0.6) / 2.326  # from the median to the 99th percentile
    faults.call(lone.point, lambda: asyncio.sleep(chance.lognormvariate(math.log(0.6), spread)))
    for _ in range(500):
        await lone.seconds()
    assert faults.visits(lone.point) < 1.03 * 500


@regression
async def test_the_second_request_gets_the_text_that_is_still_to_come(faults):
    voice = fakes.TTS(faults)
    first = voice.stream()
    first._run = lambda _: asyncio.Event().wait()  # it never connects
    async with first:
        first.push_text("One two. Three")
        await settle(3)
        first.push_text(" four.")
        first.end_input()
        await ends_within(0.1, anext(first))
    assert list(voice.requests) == [("stream", "One two. Three four.")]


# Whole calls, in which a healthy turn has 0.9 s of dead air


async def dead_air(call):
    began = now()
    call.session.generate_reply(user_input="hello")
    while call.session.agent_state != "speaking" and now() < began + 30:
        await settle(0.05)
    silence = now() - began
    await settle(5)
    return silence


@regression
@pytest.mark.parametrize("point", ["llm.request", "tts.stream", "tts.synthesize"])
@pytest.mark.parametrize("adapters", [False, True])
async def test_one_stuck_request_in_a_call(faults, point, adapters):
    class Counting(Agent):
        runs = 0

        def llm_node(self, *args):
            self.runs += 1
            return Agent.default.llm_node(self, *args)

        def tts_node(self, *args):
            self.runs += 1
            return Agent.default.tts_node(self, *args)

    path = "synthesize" if point == "tts.synthesize" else "stream"
    mind, voice = fakes.LLM(faults, [REPLY]), fakes.TTS(faults, streaming=path == "stream")
    if adapters:
        mind = llm.FallbackAdapter([mind, fakes.LLM(faults, name="backup")])
        voice = tts.FallbackAdapter([voice, fakes.TTS(faults, name="backup")])
    call = await CallRig(faults, llm=mind, tts=voice).start(agent := Counting(instructions=""))
    faults.delay("llm.request", 0.6)
    faults.delay(f"tts.{path}", 0.3)
    in_turn(faults, point, 1000, 0.6 if point == "llm.request" else 0.3)
    assert 2.85 < await dead_air(call) <= 3.3
    assert (call.replies, call.errors, agent.runs) == ([REPLY], [], 2)
    assert (call.session.llm, call.session.tts, faults.opened["backup"]) == (mind, voice, 0)
    await call.session.aclose()
    assert faults.still_open == []


@regression
@pytest.mark.parametrize(("kind", "path"), [("llm", "request"), ("tts", "stream")])
async def test_a_lasting_outage_with_a_healthy_backup(faults, kind, path):
    rig = Rig(faults, kind, path)
    call = await CallRig(faults, **{kind: rig.adapter}).start()
    for name in (kind, "llm", "tts", "backup"):
        faults.delay(f"{name}.request", 0.6)
        faults.delay(f"{name}.stream", 0.3)
    faults.go_silent(rig.primary)
    silences = [await dead_air(call) for _ in range(4)]
    assert silences == pytest.approx([4.9, 4.9, 4.9, 0.9], abs=0.1)
    await call.end()


@regression
async def test_a_tool_runs_once_when_both_requests_call_it(faults):
    runs = []

    @function_tool
    async def pay():
        """Take the payment."""
        runs.append(now())

    async def reply(_):
        return fakes.ToolCall("pay")

    call = CallRig(faults, llm=model(faults, "llm", reply))
    await call.start(Agent(instructions="", tools=[pay]))
    faults.swallow_cancellation("llm.request", times=1)
    call.session.generate_reply(user_input="pay")
    await settle(3)
    assert len(runs) == 1
    faults.recover()
    await settle(5)
    assert (len(runs), faults.visits("llm.chunk")) == (1, 2)
    await call.end()
