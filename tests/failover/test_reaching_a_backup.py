"""LLMs and TTSs in an outage: a healthy one is always reached, and nothing is said too often."""

import asyncio
import contextlib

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

from failover.rigs import REQUESTS, Rig, model
from livekit_hardened import set_hedge_delay
from livekit_hardened.confirm.support import seconds_per_request
from support import ends_within, events, now, our_logs, settle

regression = pytest.mark.regression
STREAMS = [request for request in REQUESTS if request[0] != "stt"]


@pytest.fixture(params=REQUESTS, ids="-".join)
def rig(request, faults):
    return Rig(faults, *request.param)


def mid_output(rig, name="primary"):
    return f"{name}.chunk" if rig.kind == "llm" else f"{name}.frame"


async def die_after(seconds=0.3):
    await settle(seconds)
    raise APIConnectionError


async def answered_at(rig, patience):
    """An impatient caller interrupts each request, and so starts the next."""
    for _ in range(20):
        try:
            await asyncio.wait_for(rig.request(), patience)
            return now()
        except asyncio.TimeoutError:
            pass
    return float("inf")


# Silence adds up


@regression
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
async def test_an_impatient_caller_reaches_the_backup_of_a_silent_provider(faults, rig, share):
    faults.go_silent(rig.primary)
    assert await answered_at(rig, share * rig.timeout) <= 1.5 * rig.timeout
    began = now()
    assert await answered_at(rig, share * rig.timeout) - began <= 1.5 * rig.timeout


@regression
@pytest.mark.parametrize("rig", STREAMS, indirect=True, ids="-".join)
async def test_and_of_one_that_always_trails_off_after_its_first_word(faults, rig):
    faults.go_silent(mid_output(rig))
    assert await answered_at(rig, 0.7 * rig.timeout) <= 2 * rig.timeout


@regression
@pytest.mark.parametrize("kind", ["llm", "tts"])
async def test_a_caller_who_keeps_saying_hello_is_answered(faults, kind):
    rig = Rig(faults, kind, "stream" if kind == "tts" else "request")
    faults.go_silent(rig.primary)
    async with fakes.offline_session(faults, **{kind: rig.adapter}, stt=None) as session:
        speaker = session.output.audio
        await session.start(Agent(instructions=""))
        while now() < 2 * rig.timeout:
            await session.interrupt()
            session.generate_reply(user_input="hello?")
            await settle(0.8 * rig.patience)
        assert speaker.played > 0


@regression
async def test_and_so_is_one_whose_model_is_silent_only_after_its_tool_calls(faults):
    @function_tool
    async def look_up():
        """Look it up."""
        return "found"

    async def reply(chat_ctx, seconds=0):
        if chat_ctx.items[-1].type != "function_call_output":
            return fakes.ToolCall("look_up")
        await settle(seconds)
        return "Found it."

    models = [model(faults, "a", lambda ctx: reply(ctx, 1000)), model(faults, "b", reply)]
    async with fakes.offline_session(faults, llm=llm.FallbackAdapter(models), stt=None) as session:
        speaker = session.output.audio
        await session.start(Agent(instructions="", tools=[look_up]))
        for _ in range(4):
            assert speaker.played == 0
            await session.interrupt()
            session.generate_reply(user_input="hello?")
            await settle(9)
        assert speaker.played > 0


async def test_an_answer_wipes_out_earlier_silence(faults, rig):
    for _ in range(3):
        faults.delay(rig.primary, 0.9 * rig.timeout)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(rig.request(), 0.9 * rig.patience)
        faults.recover()
        assert await rig.request()
    assert faults.visits(rig.backup) == 0


# Anyone can join


@regression
@pytest.mark.parametrize("probe_takes", [0.5, 1000])
async def test_a_primary_that_has_recovered_joins_the_race(faults, rig, probe_takes):
    async def fail_and_then_recover():
        faults.delay(rig.primary, probe_takes, times=1)
        raise APIConnectionError

    faults.call(rig.primary, fail_and_then_recover)
    assert await rig.request()
    set_hedge_delay(rig.adapter, 1)
    faults.go_silent(rig.backup)
    assert await ends_within(1.2, rig.request())


@regression
@pytest.mark.parametrize("rig", [r for r in REQUESTS if r[1] != "stream"], indirect=True)
async def test_even_one_that_failed_earlier_in_this_request(faults, rig):
    set_hedge_delay(rig.adapter, 1)
    faults.fail(rig.primary, times=1)
    faults.go_silent(rig.backup)
    assert await ends_within(1.2, rig.request())


@regression
@pytest.mark.parametrize("rig", STREAMS, indirect=True, ids="-".join)
async def test_with_all_down_one_that_dies_in_mid_output_does_not_hide_the_others(faults, rig):
    await rig.take_both_down()
    faults.recover()
    faults.call(mid_output(rig), die_after)
    await asyncio.gather(rig.request(), return_exceptions=True)
    assert await asyncio.gather(rig.request(), return_exceptions=True) == [True]


@pytest.mark.parametrize("rig", STREAMS, indirect=True, ids="-".join)
async def test_one_that_died_in_mid_output_does_not_overtake_a_slow_backup(faults, rig):
    set_hedge_delay(rig.adapter, 1)
    faults.call(mid_output(rig), die_after)
    await asyncio.gather(rig.request(), return_exceptions=True)
    faults.delay(rig.backup, 1.5)
    assert await asyncio.gather(rig.request(), return_exceptions=True) == [True]
    assert rig.changes == [("primary", False)]


# Output that has begun


@regression
async def test_a_stalled_answer_is_replaced_once_the_replacement_is_ready(faults):
    adapter = llm.FallbackAdapter([model(faults, n) for n in "ab"], retry_on_chunk_sent=True)
    faults.hang("a.chunk")
    faults.delay("b.request", 2)
    answer = await ends_within(7.3, adapter.chat(chat_ctx=llm.ChatContext.empty()).collect())
    assert (answer.text, now() >= 7) == ("II am b.", True)


@regression
async def test_a_stalled_sentence_is_said_again_by_the_backup(faults):
    rig = Rig(faults, "tts", "synthesize")
    faults.hang("primary.frame")

    async def listen():
        async with rig.adapter.synthesize("one two", conn_options=APIConnectOptions()) as stream:
            return [audio async for audio in stream]

    heard = await ends_within(10.6, listen())
    assert seconds_per_request(heard) == pytest.approx([0.1, 0.2], abs=0.06)


@regression
@pytest.mark.parametrize("backup", ["none", "healthy", "dies too", "streams"])
async def test_the_opening_of_a_sentence_is_said_twice_at_most(faults, backup):
    voices = [fakes.TTS(faults, name="primary", streaming=False)]
    if backup != "none":
        voices.append(fakes.TTS(faults, name="backup", streaming=backup == "streams"))
    faults.call("primary.frame", die_after)
    if backup == "dies too":
        faults.call("backup.frame", die_after)
    adapter = tts.FallbackAdapter(voices)
    async with fakes.offline_session(faults, ["One two three four."], tts=adapter) as session:
        speaker = session.output.audio
        await session.start(Agent(instructions=""))
        await session.generate_reply(user_input="hello")
    is_whole = backup in ("healthy", "streams")
    assert 0 < speaker.played - 0.4 * is_whole < (0.12 if is_whole else 0.23)  # 0.1 s a word
    assert session.history.items[-1].interrupted is not is_whole


@pytest.mark.parametrize("path", ["stream", "synthesize"])
@pytest.mark.parametrize("fault", ["fail", "hang"])
async def test_a_backup_that_gives_nothing_does_not_cost_the_primary_its_retry(faults, fault, path):
    primary = fakes.TTS(faults, name="primary", streaming=False)
    backup = fakes.TTS(faults, name="backup", streaming=path == "stream")
    faults.call("primary.frame", die_after, times=1)
    getattr(faults, fault)(f"backup.{path}")
    async with fakes.offline_session(faults, tts=tts.FallbackAdapter([primary, backup])) as session:
        speaker = session.output.audio
        await session.start(Agent(instructions=""))
        await ends_within(12, session.say("One two three four.").wait_for_playout())
    assert faults.visits("primary.synthesize") >= 2
    assert 0.4 < speaker.played < 0.52  # 0.1 s a word
    assert not session.history.items[-1].interrupted


@pytest.mark.parametrize("path", ["stream", "synthesize"])
async def test_a_local_voice_retries_each_sentence_and_gets_one_request_at_a_time(faults, path):
    primary = type("Local", (fakes.TTS,), {})(faults, name="primary", streaming=False)
    backup = fakes.TTS(faults, name="backup", streaming=path == "stream")
    faults.fail(f"backup.{path}", APIStatusError("no credit", status_code=402, retryable=False))
    sentences = ["Your total is ten dollars today.", "The payment has gone through."]
    speak, dropped, speaking, whole, most = primary._speak, set(), [], [], []

    async def drop_each_once(path, text, emitter):
        speaking.append(text)
        most.append(len(speaking))
        try:
            await speak(path, text if text in dropped else "One", emitter)
            await settle(0.3)
            if text not in dropped:
                dropped.add(text)
                raise APIConnectionError
            whole.append(text)
        finally:
            speaking.remove(text)

    primary._speak = drop_each_once
    async with fakes.offline_session(faults, tts=tts.FallbackAdapter([primary, backup])) as session:
        await session.start(Agent(instructions=""))
        await session.say(" ".join(sentences))
        assert (whole, max(most)) == (sentences, 1)
    assert not session.history.items[-1].interrupted


@regression
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("how", ["generate_reply", "say"])
async def test_a_reply_that_is_cut_short_is_marked_as_interrupted(faults, streaming, how):
    adapter = tts.FallbackAdapter([fakes.TTS(faults, streaming=streaming)])
    async with fakes.offline_session(faults, tts=adapter) as session:
        errors, marks = events(session, "error"), []
        session.on("conversation_item_added", lambda e: marks.append(e.item.model_copy()))
        await session.start(Agent(instructions=""))
        faults.call("tts.frame", die_after)
        for _ in range(2):
            await (session.say("One two three.") if how == "say" else session.generate_reply())
            faults.recover()
    assert [item.interrupted for item in marks if item.type == "message"] == [True, False]
    assert [event.error.recoverable for event in errors] == [True]


def last_words(faults, ends_segment):
    """A voice whose socket drops after two words. Its plugin ends the segment as given."""

    async def speak(path, text, emitter):
        emitter.initialize(
            request_id="r", sample_rate=24000, num_channels=1, mime_type="audio/pcm", stream=True
        )
        emitter.start_segment(segment_id="s")
        emitter.push(b"\1\0" * 4800)
        if ends_segment == "when it is told so":
            emitter.end_segment()
        try:
            await die_after()
        finally:
            if ends_segment == "as it cleans up":
                emitter.end_segment()
                await settle(0.1)
            elif ends_segment == "with its input":
                emitter.end_input()
                await settle(0.1)

    voice = fakes.TTS(faults)
    voice._speak = speak
    return voice


@pytest.mark.parametrize(
    ("ends_segment", "is_cut"),
    [
        ("when it is told so", False),
        pytest.param("as it cleans up", True, marks=regression),
        pytest.param("with its input", True, marks=regression),
    ],
)
async def test_a_reply_whose_segment_was_complete_is_not_said_again(faults, ends_segment, is_cut):
    adapter = tts.FallbackAdapter([last_words(faults, ends_segment), fakes.TTS(faults, name="b")])
    async with fakes.offline_session(faults, tts=adapter) as session:
        errors = events(session, "error")
        await session.start(Agent(instructions=""))
        await session.say("One two.")
    assert (session.history.items[-1].interrupted, errors) == (False, [])
    assert faults.visits("b.stream") == is_cut


@pytest.mark.parametrize("where", ["in a reply", "outside one"])
async def test_a_voice_that_drops_once_does_not_make_an_error_handler_hang_up(faults, where):
    rig = Rig(faults, "tts", "stream")
    faults.call("primary.frame", die_after, times=1)
    async with fakes.offline_session(faults, tts=rig.adapter) as session:
        errors = events(session, "error")
        await session.start(Agent(instructions=""))
        speech = session.say("One two.") if where == "in a reply" else rig.request()
        with contextlib.suppress(APIError):
            await speech
    assert (rig.changes[0], all(e.error.recoverable for e in errors)) == (("primary", False), True)


@pytest.mark.parametrize("point", ["frame", "disconnect"])
async def test_a_voice_that_drops_loses_no_tool_call_of_its_reply(faults, point):
    @function_tool
    async def book():
        """Book the table."""
        return "booked"

    async def reply(chat_ctx):
        if chat_ctx.items[-1].type == "function_call_output":
            return "It is booked."
        return ["Let me book that for you now. One moment.", fakes.ToolCall("book")]

    voices = [
        tts.StreamAdapter(tts=fakes.TTS(faults, streaming=False)),
        fakes.TTS(faults, name="b"),
    ]
    adapter = tts.FallbackAdapter(voices, max_retry_per_tts=0)
    faults.call(f"tts.{point}", die_after, times=1)
    faults.delay("llm.chunk", 0.5)
    session = fakes.offline_session(faults, llm=model(faults, "llm", reply), tts=adapter, stt=None)
    async with session:
        await session.start(Agent(instructions="", tools=[book]))
        await session.generate_reply(user_input="hello")
    assert faults.unvisited == []
    assert session.history.items[-1].text_content == "It is booked."


@regression(until="1.8.2")
async def test_a_model_that_dies_after_its_tool_call_does_not_have_it_repeated(faults):
    models = [fakes.LLM(faults, [fakes.ToolCall("pay")], name=name) for name in "ab"]
    faults.call("a.chunk", die_after)
    calls, adapter = [], llm.FallbackAdapter(models)
    stream = adapter.chat(chat_ctx=llm.ChatContext.empty(), conn_options=APIConnectOptions())
    with contextlib.suppress(APIError):
        async with stream:
            async for chunk in stream:
                calls += chunk.delta.tool_calls
    assert (len(calls), faults.unvisited) == (1, [])


# Logs


@pytest.mark.parametrize("where", ["at once", "in mid-output"])
async def test_a_providers_error_is_in_no_message_of_ours(faults, rig, where, caplog):
    async def quote_the_caller():
        await settle(0.3)
        raise APIConnectionError("cannot say 4111 1111")

    caplog.set_level("DEBUG", "livekit.agents")
    errors = events(rig.adapter, "error")
    for name in rig.names:
        is_first = where == "at once" or rig.kind == "stt"
        faults.call(f"{name}.{rig.path}" if is_first else mid_output(rig, name), quote_the_caller)
    for _ in range(2):
        await asyncio.gather(rig.request(), return_exceptions=True)
        await settle()
    assert [log.getMessage() for log in our_logs(caplog, 0) if "4111" in log.getMessage()] == []
    if rig.kind == "tts":  # an LLM's own error is passed on, as on stock
        assert [event for event in errors if "4111" in f"{event.error} {event!r}"] == []
