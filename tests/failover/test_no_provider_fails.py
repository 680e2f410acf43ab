"""LLMs and TTSs that are healthy, but slow or not repeatable: the race must do them no harm."""

import asyncio
import contextlib
import logging

import pytest
from livekit import rtc
from livekit.agents import Agent, APIError, APIStatusError, function_tool, llm, stt, tts
from livekit.plugins import faults as fakes

from failover.rigs import REQUESTS, Rig, model
from livekit_hardened import set_hedge_delay
from livekit_hardened.confirm.support import availability, speak
from support import events, now, other_tasks, our_logs, settle

regression = pytest.mark.regression
VARIABLE = "LIVEKIT_HARDENED_HEDGE_DELAY"


class Graph(fakes.LLM):
    """A subclass, so unknown. Like a LangGraph agent, it would run its tools inside a request."""


class Search(llm.ProviderTool):
    pass


async def answer(adapter, **options):
    return (await adapter.chat(chat_ctx=llm.ChatContext.empty(), **options).collect()).text


def requests(faults, *names):
    return [faults.visits(f"{name}.request") for name in names]


def fail_and_then_take(faults, point, seconds):
    async def fail():
        faults.delay(point, seconds)
        raise RuntimeError("down")

    return fail


# What is not repeatable


@pytest.mark.parametrize(("delay", "seconds"), [("", 7), ("1", 1.5), ("", 500)])
@pytest.mark.parametrize("point", ["request", "chunk"])
@pytest.mark.parametrize("backup", [Graph, fakes.LLM])
async def test_a_graph_that_takes_a_payment_runs_once_and_to_its_end(
    faults, monkeypatch, delay, seconds, point, backup
):
    monkeypatch.setenv(VARIABLE, delay)
    adapter = llm.FallbackAdapter([Graph(faults, name="a"), backup(faults, name="b")])
    changes = availability(adapter, "llm")
    for turn in range(1, 5):
        faults.delay(f"a.{point}", seconds, times=1)
        assert await answer(adapter) == "All right then."
        await settle()
        assert (requests(faults, "a", "b"), changes) == ([turn, 0], [])


@pytest.mark.parametrize("point", ["request", "chunk"])
async def test_a_request_with_a_tool_that_the_provider_runs_is_left_alone(faults, point):
    rig = Rig(faults, "llm", "request")
    faults.delay(f"primary.{point}", 7, times=1)
    assert await answer(rig.adapter, tools=[Search(id="search")]) == "All right then."
    assert (now(), faults.visits(rig.backup), rig.changes) == (pytest.approx(7), 0, [])


async def test_an_unknown_backup_is_asked_only_when_stock_would_ask_it(faults, monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    models = [fakes.LLM(faults, name="a"), Graph(faults, name="b"), fakes.LLM(faults, name="c")]
    adapter = llm.FallbackAdapter(models)
    faults.delay("a.request", 20)
    for _ in range(5):
        assert await answer(adapter) == "All right then."
    assert requests(faults, "a", "b") == [5, 0]
    faults.fail("a.request")
    assert await answer(adapter) == "All right then."
    assert requests(faults, "b") == [1]


async def test_no_timeout_of_ours_brings_an_unknown_backup_in(faults):
    adapter = llm.FallbackAdapter([model(faults, "a"), Graph(faults, name="graph")])
    faults.delay("a.request", 65)
    assert (await answer(adapter), requests(faults, "graph")) == ("I am a.", [0])


@pytest.mark.parametrize("when", ["in that request", "in the next"])
async def test_nor_does_the_refusal_of_an_extra_request(faults, when):
    async def be_slow():
        await settle(7)
        if when == "in that request":
            raise RuntimeError("down")

    async def refuse_while_the_first_is_working():
        if now() < 6:
            raise APIStatusError("too many requests", status_code=429)

    adapter = llm.FallbackAdapter([*(model(faults, n) for n in "ab"), Graph(faults, name="graph")])
    faults.call("a.request", be_slow, times=2)
    faults.call("b.request", refuse_while_the_first_is_working)
    await answer(adapter)
    faults.fail("a.request")
    assert (await answer(adapter), requests(faults, "graph")) == ("I am b.", [0])


async def test_an_unknown_backup_that_serves_while_all_are_down_is_not_preferred(faults):
    adapter = llm.FallbackAdapter([model(faults, "a"), Graph(faults, name="graph")])
    faults.fail("a.request")
    faults.fail("graph.request")
    with pytest.raises(APIError):
        await answer(adapter)
    await settle()
    faults.recover("graph.request")
    assert await answer(adapter) == "All right then."
    await settle()
    faults.recover()
    assert await answer(adapter) == "I am a."


async def test_an_unknown_model_gets_stocks_probes(faults):
    adapter = llm.FallbackAdapter([Graph(faults, name="a"), fakes.LLM(faults, name="b")])
    changes = availability(adapter, "llm")

    async def fail_and_then_be_slow():
        faults.delay("a.request", 100)
        raise RuntimeError("down")

    faults.call("a.request", fail_and_then_be_slow)
    for _ in range(3):
        await answer(adapter)
        await settle(40)
    assert (requests(faults, "a"), changes) == ([2], [("a", False), ("a", True)])


@regression
async def test_set_hedge_delay_vouches_for_an_unknown_model(faults):
    adapter = llm.FallbackAdapter([Graph(faults, name=name) for name in "ab"])
    set_hedge_delay(adapter, 1)
    faults.delay("a.request", 7)
    assert (await answer(adapter), now()) == ("All right then.", pytest.approx(1))


@regression
async def test_one_line_says_why_an_adapter_is_not_raced(faults, caplog):
    caplog.set_level(logging.INFO, "livekit.agents")
    adapter = llm.FallbackAdapter([Graph(faults, name="graph"), fakes.LLM(faults)])
    for _ in range(3):
        await answer(adapter)
    lines = [log.getMessage() for log in our_logs(caplog)]
    assert ["graph" in line and "set_hedge_delay" in line for line in lines] == [True]


async def test_a_voice_that_may_be_local_is_not_given_one_request_twice_at_once(faults):
    class Local(fakes.TTS):
        pass

    adapter = tts.FallbackAdapter([voice := Local(faults), voice])
    faults.delay("tts.synthesize", 15)
    assert await speak(adapter, "synthesize", "one two") == pytest.approx(0.2, abs=0.03)
    assert faults.visits("tts.synthesize") == 1


async def test_nor_a_second_probe(faults):
    class Local(fakes.TTS):
        pass

    adapter = tts.FallbackAdapter([Local(faults), fakes.TTS(faults, name="b")], max_retry_per_tts=0)
    faults.call("tts.synthesize", fail_and_then_take(faults, "tts.synthesize", 14))
    for _ in range(2):
        await speak(adapter, "synthesize", "one two")
        await settle(11)
    assert faults.visits("tts.synthesize") == 2


# Output that has begun


@pytest.mark.parametrize("backups", [0, 1])
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_slow_local_voice_says_all_of_a_long_second_sentence(faults, backups, is_wrapped):
    local = fakes.TTS(faults, name="local", streaming=False)
    others = [fakes.TTS(faults, name="backup")] * backups
    faults.call("local.synthesize", lambda: settle(0.6 * len(local.requests[-1][1].split())))
    reply = "Here is the thing you asked about. " + "Word " * 23 + "end."
    adapter = tts.FallbackAdapter([tts.StreamAdapter(tts=local) if is_wrapped else local, *others])
    async with fakes.offline_session(faults, [reply], tts=adapter, stt=None) as session:
        speaker, errors = session.output.audio, events(session, "error")
        await session.start(Agent(instructions=""))
        await session.generate_reply(user_input="hello")
    assert (speaker.played, errors) == (pytest.approx(3.1, abs=0.06), [])


async def test_a_slow_local_voice_is_heard_out_through_stream(faults):
    adapter, seconds = tts.FallbackAdapter([fakes.TTS(faults, streaming=False)]), [0, 15]
    faults.call("tts.synthesize", lambda: settle(seconds.pop(0)))
    text = "This is the first sentence. And this is the next."
    assert await speak(adapter, "stream", text) == pytest.approx(1.0, abs=0.05)


@pytest.mark.parametrize("rig", [r for r in REQUESTS if r[0] != "stt"], ids="-".join)
async def test_a_long_pause_in_mid_output_cuts_nothing(faults, rig):
    rig = Rig(faults, *rig)
    set_hedge_delay(rig.adapter, 1)
    point = "primary.chunk" if rig.kind == "llm" else "primary.frame"
    faults.delay(point, 11 * rig.timeout, times=1)
    assert await rig.request()
    assert (now() >= 11 * rig.timeout, faults.visits(rig.backup), rig.changes) == (True, 0, [])


async def test_a_replacement_that_is_not_ready_cuts_nothing(faults):
    models = [fakes.LLM(faults, name=name) for name in "ab"]
    adapter = llm.FallbackAdapter(models, retry_on_chunk_sent=True)
    faults.delay("a.chunk", 8, times=1)
    faults.delay("b.request", 4)
    assert await answer(adapter) == "All right then."
    await settle()
    assert faults.still_open == []


@pytest.mark.parametrize("seconds", [6, 100])
async def test_a_pause_after_a_tool_call_does_not_have_it_made_again(faults, seconds):
    script = [[fakes.ToolCall("pay"), fakes.ToolCall("check")]]
    models = [model(faults, name, lambda _: asyncio.sleep(0, script[0])) for name in "ab"]
    adapter, calls = llm.FallbackAdapter(models, retry_on_chunk_sent=True), []
    faults.delay("a.chunk", seconds, times=1)
    with contextlib.suppress(APIError):
        async with adapter.chat(chat_ctx=llm.ChatContext.empty()) as stream:
            async for chunk in stream:
                calls += [call.name for call in chunk.delta.tool_calls]
    assert (calls.count("pay"), requests(faults, "b"), faults.unvisited) == (1, [0], [])


# Slow is not down


async def test_a_model_that_is_receiving_is_never_given_up_on(faults):
    async def reason():
        for _ in range(200):
            await settle(0.5)

    faults.call("a.request", reason)
    assert await answer(llm.FallbackAdapter([model(faults, "a")])) == "I am a."


async def test_nor_one_that_sends_empty_chunks_from_another_task(faults):
    provider, streams = fakes.LLM(faults), []

    async def reason():
        for _ in range(100):
            await settle(1)
            streams[0]._event_ch.send_nowait(llm.ChatChunk(id="r", delta={"role": "assistant"}))

    def chat(**options):
        streams.append(fakes.LLM.chat(provider, **options))
        return streams[0]

    provider.chat = chat
    faults.call("llm.request", lambda: asyncio.gather(reason()))
    assert await answer(llm.FallbackAdapter([provider])) == "All right then."


async def test_a_caller_who_dictates_in_pieces_does_not_cost_a_model_the_later_turns(faults):
    adapter = llm.FallbackAdapter([model(faults, name) for name in "ab"])
    changes = availability(adapter, "llm")
    faults.delay("a.request", 2)
    faults.delay("b.request", 0.6)
    for _ in range(4):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(answer(adapter), 1.5)
    await answer(adapter)
    assert ([await answer(adapter) for _ in range(4)], changes) == (["I am a."] * 4, [])


@pytest.mark.parametrize("rig", REQUESTS, ids="-".join)
async def test_one_lost_race_is_no_failure_however_slow_the_loser(faults, rig):
    rig = Rig(faults, *rig)
    faults.delay(rig.backup, 3 * rig.timeout)
    for seconds in (1000, 1000, 0, 1000):
        faults.delay(rig.primary, seconds)
        assert await rig.request()
    assert rig.changes == []


@pytest.mark.parametrize("rig", REQUESTS, ids="-".join)
@pytest.mark.parametrize("turns", [2, 6])
async def test_a_provider_that_is_slower_than_the_turns_still_recovers(faults, rig, turns):
    rig = Rig(faults, *rig)
    turn = rig.timeout + 2
    faults.call(rig.primary, fail_and_then_take(faults, rig.primary, turns * turn - 1))
    for _ in range(turns):
        assert await rig.request()
        await settle(turn)
    assert rig.changes == [("primary", False), ("primary", True)]


def fussy(faults, name, refusals):
    """Calls a tool and then answers. Like Gemini, it refuses to go on from another's call."""

    async def reply(chat_ctx):
        last = chat_ctx.items[-1]
        if last.type != "function_call_output":
            return fakes.ToolCall("look_up", {"by": name})
        if last.output != name:
            refusals.append(name)
            raise APIStatusError("no thought signature", status_code=400)
        return f"Done by {name}."

    return model(faults, name, reply)


@function_tool
async def look_up(by: str):
    """Look it up."""
    return by


@pytest.mark.parametrize(
    ("delay", "thinks_for"),
    [(None, [8]), (1, [1.5]), (1, [0, 1.5, 0, 8]), (None, [0, 25])],
    ids=str,
)
async def test_a_tool_chain_stays_with_the_model_that_began_it(faults, delay, thinks_for):
    refusals = []
    adapter = llm.FallbackAdapter([fussy(faults, name, refusals) for name in "ab"])
    changes = availability(adapter, "llm")
    set_hedge_delay(adapter, delay)
    seconds = iter(thinks_for)
    faults.call("a.request", lambda: settle(next(seconds, 0)))
    async with fakes.offline_session(faults, llm=adapter, stt=None) as session:
        await session.start(Agent(instructions="", tools=[look_up]))
        for _ in range(2):
            await session.generate_reply(user_input="hello")
    replies = [m.text_content for m in session.history.messages() if m.role == "assistant"]
    assert (refusals, changes, len(replies)) == ([], [], 2)
    assert replies[-1] == "Done by a."


async def test_a_model_that_refuses_anothers_tool_chain_is_not_marked_down(faults):
    adapter = llm.FallbackAdapter([fussy(faults, name, []) for name in "ab"])
    changes, seconds = availability(adapter, "llm"), iter([0, 35])
    faults.call("a.request", lambda: settle(next(seconds)))
    async with fakes.offline_session(faults, llm=adapter, stt=None) as session:
        await session.start(Agent(instructions="", tools=[look_up]))
        await session.generate_reply(user_input="hello")
    assert (session.history.items[-1].text_content, changes) == ("Done by a.", [])


# A backup that nobody needs


@pytest.mark.parametrize("rig", REQUESTS, ids="-".join)
async def test_a_backup_that_is_down_is_sent_nothing_while_the_primary_serves(faults, rig):
    rig = Rig(faults, *rig)
    await rig.take_both_down()
    faults.recover(rig.primary)
    visits = faults.visits(rig.backup)
    for _ in range(3):
        assert await rig.request()
        await settle()
    assert faults.visits(rig.backup) == visits


@pytest.mark.parametrize("is_nested", [False, True])
async def test_words_that_only_a_non_streaming_backup_finds_in_a_short_sound_wait(
    faults, is_nested
):
    class Whisper(fakes.STT):
        async def _recognize_impl(self, buffer, **options):
            return await super()._recognize_impl(fakes.speech("Thank you."), **options)

    ears = [fakes.STT(faults), Whisper(faults, name="whisper", streaming=False)]
    if is_nested:
        ears[1] = stt.FallbackAdapter(ears[1:], vad=fakes.VAD(faults))
    adapter = stt.FallbackAdapter(ears, vad=fakes.VAD(faults))
    set_hedge_delay(adapter, 1)
    faults.delay("stt.recognize", 3)
    cough = fakes.speech("")
    padding = rtc.AudioFrame.create(cough.sample_rate, 1, cough.sample_rate // 2)  # as a VAD adds
    heard = await adapter.recognize([padding, cough, padding])
    assert heard.alternatives[0].text == ""


# Metrics


@pytest.mark.parametrize("rig", [r for r in REQUESTS if r[0] != "stt"], ids="-".join)
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_losers_time_to_first_output_is_how_long_it_was_waited_for(faults, rig, is_nested):
    rig = Rig(faults, *rig)
    if is_nested:
        adapter = type(rig.adapter)
        rig.adapter = adapter([adapter(rig.providers[:1]), rig.providers[1]])
    set_hedge_delay(rig.adapter, 1)
    seen, field = [], "ttft" if rig.kind == "llm" else "ttfb"
    rig.adapter.on("metrics_collected", lambda m: seen.append(getattr(m, field)))
    faults.delay(rig.primary, 3)
    assert await rig.request()
    await settle(5)
    assert sorted(seen)[0] >= 0
    assert len(seen) <= 2


async def test_a_loser_that_has_sent_an_empty_chunk_reports_no_negative_time(faults):
    adapter = llm.FallbackAdapter([model(faults, name, opens_empty=True) for name in "ab"])
    seen = events(adapter, "metrics_collected")
    faults.delay("a.request", 8)
    await answer(adapter)
    await settle()
    assert min(metrics.ttft for metrics in seen) >= 0


@regression
async def test_the_probe_of_an_unknown_model_ends_with_the_session(faults):
    adapter = llm.FallbackAdapter([Graph(faults, name=name) for name in ("primary", "backup")])
    faults.call("primary.request", fail_and_then_take(faults, "primary.request", 1000), times=1)
    async with fakes.offline_session(faults, llm=adapter) as session:
        await session.start(Agent(instructions=""))
        await session.generate_reply(user_input="hello")
    await settle()
    assert (requests(faults, "primary", "backup"), other_tasks()) == ([2, 1], set())
