"""What is particular to racing an LLM's chunks, and a TTS whose text is still coming."""

import asyncio

import pytest
from livekit.agents import Agent, APIConnectionError, llm, telemetry, tts
from livekit.plugins import faults as fakes
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from failover.rigs import Rig, model
from livekit_hardened import set_hedge_delay
from livekit_hardened.confirm.support import speak
from support import before, ends_within, events, now, settle

regression = pytest.mark.regression


class Model(fakes.LLM):
    """Says its name, after a chunk with no content."""

    @property
    def model(self):
        return self.label

    async def _answer(self, chat_ctx, tools):
        return [f"I am {self.label}."]

    def chat(self, **options):
        stream = super().chat(**options)
        stream._event_ch.send_nowait(llm.ChatChunk(id=self.label, delta={"role": "assistant"}))
        return stream


def models(faults, delay=1, **options):
    adapter = llm.FallbackAdapter([Model(faults, name=name) for name in "ab"], **options)
    set_hedge_delay(adapter, delay)  # which vouches for the subclass
    return adapter


async def answer(adapter):
    request = adapter.chat(chat_ctx=llm.ChatContext.empty()).collect()
    return (await ends_within(100, request)).text


@regression
@pytest.mark.parametrize(("seconds", "winner"), [(1.5, "a"), (4, "b")])
async def test_an_empty_chunk_wins_nothing_and_only_the_winners_gets_out(faults, seconds, winner):
    adapter = models(faults)
    faults.delay("a.request", seconds)
    faults.delay("b.request", 1)
    async with adapter.chat(chat_ctx=llm.ChatContext.empty()) as stream:
        chunks = [chunk async for chunk in stream]
    assert faults.visits("b.request") == 1
    assert [chunk.id for chunk in chunks if not chunk.delta.content] == [winner]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == f"I am {winner}."
    if not before("1.6.10"):
        assert adapter.metrics_metadata["model_name"] == winner


@regression
async def test_twelve_timeouts_end_a_stalled_answer_and_nothing_is_said_twice(faults):
    faults.hang("a.chunk")
    async with fakes.offline_session(faults, llm=models(faults), stt=None) as session:
        errors = events(session, "error")
        await session.start(Agent(instructions=""))
        await ends_within(61, session.generate_reply(user_input="hello").wait_for_playout())
    assert (now() >= 60, [event.error.recoverable for event in errors]) == (True, [False])
    assert faults.visits("b.request") == 0


async def test_a_long_tool_call_after_some_text_is_not_a_stall(faults):
    async def receive():
        for _ in range(100):
            await settle(0.5)

    faults.call("a.chunk", lambda: asyncio.create_task(receive()), times=1)
    assert await answer(models(faults)) == "I am a."
    assert (now(), faults.visits("b.request")) == (pytest.approx(50), 0)


async def test_a_slow_close_after_the_answer_is_not_a_stall(faults):
    rig = Rig(faults, "llm", "request")
    faults.delay("primary.close", 20)
    assert (await rig.request(), now(), rig.changes) == (True, pytest.approx(20), [])


@regression
async def test_retry_on_chunk_sent_asks_a_loser_afresh(faults):
    faults.delay("a.request", 1.5)
    faults.hang("b.request", times=1)
    faults.fail("a.chunk")
    assert await answer(models(faults, retry_on_chunk_sent=True)) == "II am b."


@pytest.mark.skipif(before("1.8.5"), reason="added in 1.8.5")
@regression
async def test_a_sticky_adapter_stays_with_the_winner(faults):
    adapter, answers = models(faults, sticky=True), []
    for slow in ("a", "neither", "b", "neither"):
        faults.delay(f"{slow}.request", 3, times=1)
        answers.append(await answer(adapter))
    assert answers == ["I am b.", "I am b.", "I am a.", "I am a."]


@regression
async def test_an_adapter_inside_an_adapter_races_too(faults):
    outer = llm.FallbackAdapter([models(faults), model(faults, "c")])
    faults.hang("a.request")
    assert (await answer(outer), now()) == ("I am b.", pytest.approx(1))
    faults.hang("b.request")
    assert (await answer(outer), now()) == ("I am c.", pytest.approx(6))


@pytest.mark.skipif(before("1.8.10"), reason="older spans do not name the provider that served")
@regression
@pytest.mark.parametrize(("kind", "path"), [("llm", "request"), ("tts", "stream")])
async def test_the_adapters_span_names_the_winner_and_holds_both_requests(faults, kind, path):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    rig = Rig(faults, kind, path, retries=1)
    set_hedge_delay(rig.adapter, 1)
    faults.delay(rig.primary, 3)
    telemetry.tracer.set_provider(provider)
    try:
        assert await rig.request()
        await settle()
    finally:
        telemetry.tracer.set_provider(trace.get_tracer_provider())
    spans = exporter.get_finished_spans()
    [outer] = [span for span in spans if span.name == f"{kind}_fallback_adapter"]
    assert outer.attributes[telemetry.trace_types.ATTR_FALLBACK_LABEL] == "backup"
    parents = [span.parent.span_id for span in spans if span.name == f"{kind}_request"]
    assert parents == [outer.context.span_id] * 2


@regression
@pytest.mark.parametrize("streaming", [True, False])
async def test_a_backup_gets_the_text_so_far_and_the_rest_as_it_comes(faults, streaming):
    backup = fakes.TTS(faults, name="backup", streaming=streaming, sample_rate=16000)
    adapter = tts.FallbackAdapter([fakes.TTS(faults, name="primary", streaming=False), backup])
    set_hedge_delay(adapter, 1)
    faults.hang("primary.synthesize")
    reply = "This is the first sentence of it. And here is the second one, which is slow."
    words = reply.split()
    async with adapter.stream() as stream:
        for word in words:
            stream.push_text(f"{word} ")
            await settle(0.5)
        assert faults.opened["backup"] > 0  # asked before the text has ended
        stream.end_input()
        seconds = sum([audio.frame.duration async for audio in stream])
    assert " ".join(text for _, text in backup.requests).split() == words
    assert seconds == pytest.approx(len(words) * 0.1, abs=0.04)


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_tts_that_waits_for_its_text_is_not_raced(faults, streaming):
    voices = [fakes.TTS(faults, name=name, streaming=streaming) for name in ("primary", "backup")]
    set_hedge_delay(adapter := tts.FallbackAdapter(voices), 1)
    async with adapter.stream() as stream:
        for words in ("This is the", " first sentence of it.", " And this is", " the second."):
            await settle(200)
            stream.push_text(words)
        stream.end_input()
        assert sum([audio.frame.duration async for audio in stream]) == pytest.approx(1.2, abs=0.05)
    assert faults.opened["backup"] == 0


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("text", [" ", "\n\n", "..."])
async def test_a_flush_with_nothing_to_say_is_owed_no_audio(faults, text, streaming):
    voices = [fakes.TTS(faults, name=name, streaming=streaming) for name in ("primary", "backup")]
    changes = events(adapter := tts.FallbackAdapter(voices), "tts_availability_changed")
    faults.hang("primary.stream")
    async with adapter.stream() as stream:
        stream.push_text(text)
        stream.flush()
        await settle(200)
    assert (changes, faults.opened["backup"]) == ([], 0)


async def test_a_plugins_own_retry_of_a_later_sentence_is_not_a_stall(faults):
    async def time_out():
        await settle(10)
        raise APIConnectionError

    adapter = tts.FallbackAdapter([fakes.TTS(faults, streaming=False)])
    behaviours = [settle(0), time_out(), time_out(), settle(0)]
    faults.call("tts.synthesize", lambda: behaviours.pop(0))
    text = "Congratulations-to-you-all. And this is the second one."
    assert await speak(adapter, "stream", text) == pytest.approx(0.7, abs=0.05)


@pytest.mark.skipif(before("1.9.0"), reason="added in 1.9.0")
@regression
async def test_a_racing_backups_notices_are_passed_on(faults):
    async def give_notice():
        rig.providers[1].emit("fallback_activated", "notice")

    rig = Rig(faults, "tts", "stream")
    notices = events(rig.adapter, "fallback_activated")
    faults.delay(rig.primary, 15)
    faults.call(rig.backup, give_notice)
    assert await rig.request()
    await give_notice()
    assert notices == ["notice"]


@pytest.mark.parametrize("path", ["stream", "synthesize"])
async def test_a_close_that_fails_after_all_the_audio_cuts_nothing_short(faults, path):
    rig = Rig(faults, "tts", path)
    faults.fail("primary.close")
    assert (await rig.request(), faults.opened["backup"]) == (True, 0)


class SendsLate(fakes.TTS):
    """Reads its text at once, sends it after 0.2 s, and is never answered."""

    def stream(self, *, conn_options):
        return SendsLateStream(tts=self, conn_options=conn_options)


class SendsLateStream(tts.SynthesizeStream):
    async def _run(self, output_emitter):
        await anext(self._input_ch)
        await settle(0.2)
        self._mark_started()
        await asyncio.Future()


@regression
async def test_the_delay_counts_from_when_a_voice_sends_its_text(faults):
    adapter = tts.FallbackAdapter([SendsLate(faults), fakes.TTS(faults, name="backup")])
    set_hedge_delay(adapter, 1)
    async with adapter.stream() as stream:
        await settle(0.01)
        stream.push_text("One sentence is whole. And the next has")
        await settle(1.19)
        assert faults.opened["backup"] == 0
        await settle(0.02)
        assert faults.opened["backup"] == 1
