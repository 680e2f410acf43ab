"""Realtime replies that fail, and transcripts that are late. Only a `regression` fails on stock."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from livekit.agents import Agent, APIError, llm, utils
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone
from livekit.plugins.faults.realtime import RealtimeSession

from livekit_hardened import OutagePlan, set_outage_plan
from livekit_hardened.confirm.scripted import speak_unheard
from midcall.line import Line
from midcall.turns import tool
from support import before, now, settle

regression = pytest.mark.regression


async def each(*items):
    for item in items:
        yield item


class Session(RealtimeSession):
    """Each reply goes as the model's next outcome says."""

    def generate_reply(self, **options):
        self.realtime_model.requests.append(options.get("instructions"))
        return super().generate_reply(**options)

    async def answer_by_itself(self):
        event = await self._reply()
        event.user_initiated = False
        self.emit("generation_created", event)

    async def _reply(self):
        await settle(0.1)
        outcome, messages, calls = next(self.realtime_model.outcomes, "works"), [], []
        if outcome == "works":
            return await super()._reply()
        if outcome in ("refused", "timed out"):
            raise llm.RealtimeError(outcome)
        if outcome in ("fails in a message", "fails after words", "fails after audio"):
            (modalities := asyncio.Future()).set_result(["text", "audio"])
            text = each("Well") if outcome == "fails after words" else each()
            audio = each(tone()) if outcome == "fails after audio" else each()
            messages = [llm.MessageGeneration("item", text, audio, modalities)]
        if outcome in ("calls", "fails after a call"):
            calls = [llm.FunctionCall(call_id="call", name="pay", arguments="{}")]
        streams = self._ending(messages, outcome.startswith("fails")), self._ending(calls, False)
        return llm.GenerationCreatedEvent(*streams, user_initiated=True)

    async def _ending(self, items, fails):
        for item in items:
            yield item
        await settle(0.1 if fails else 0.11)
        if fails:
            cause = APIError("failed", body=self.realtime_model.error_body)
            error = llm.RealtimeModelError(
                timestamp=time.time(), label="model", error=cause, recoverable=True
            )
            self.emit("error", error)


class Model(fakes.RealtimeModel):
    error_body = None

    def __init__(self, faults, *outcomes):
        super().__init__(faults)
        self.outcomes, self.requests = iter(outcomes), []

    def session(self, **_):
        self.sessions.append(Session(self))
        return self.sessions[-1]


async def start(faults, *outcomes, result="paid", **options):
    async def pay():
        line.payments += 1
        return result

    model = Model(faults, *outcomes)
    line = Line(faults, **{"llm": model, "stt": None} | options)
    line.payments = 0
    line.session._events["error"].clear()  # the rig's handler would count as the application's
    return await line.start(Agent(instructions="", tools=[tool("pay", pay)])), model


@regression
@pytest.mark.parametrize("outcome", ["refused", "fails", "fails in a message"])
async def test_the_same_request_is_made_within_the_same_speech(faults, outcome):
    line, model = await start(faults, outcome)
    speech = await line.session.generate_reply(user_input="hello", instructions="Be brief.")
    assert [item.text_content for item in speech.chat_items] == ["All right then."]
    assert model.requests == ["Be brief."] * 2
    assert line.said_by("user") == ["hello"]
    await line.end()


@regression
async def test_a_reply_that_the_model_began_is_asked_for_and_its_tool_runs_once(faults):
    line, model = await start(faults, "fails", "calls")
    await model.sessions[0].answer_by_itself()
    await settle(5)
    assert (line.payments, line.replies) == (1, ["All right then."])
    await line.end()


@regression
@pytest.mark.parametrize("first", ["refused", "fails"])
@pytest.mark.parametrize("second", ["refused", "fails"])
async def test_only_once(faults, first, second):
    line, model = await start(faults, first, second)
    await line.session.generate_reply()
    await settle(30)
    assert (len(model.requests), line.session.agent_state) == (2, "listening")
    await line.say("hello")
    assert line.replies == ["All right then."]
    await line.end()


@regression
async def test_the_second_request_can_be_interrupted(faults):
    line, model = await start(faults, "fails")
    faults.delay("realtime.reply", 3)
    speech = line.session.generate_reply()
    await settle(2)
    began = now()
    await speech.interrupt()
    assert now() == began
    await settle(10)
    assert (len(model.requests), line.replies) == (2, [])
    await line.end()


@pytest.mark.parametrize(
    "outcome",
    ["fails after words", "fails after audio", "fails after a call", "is empty", "timed out"],
)
async def test_not_after_output_nor_without_proof(faults, outcome):
    line, model = await start(faults, outcome, result=None)
    line.session.generate_reply()
    await settle(30)
    assert len(model.requests) == 1
    await line.end()


@pytest.mark.parametrize("outcome", ["refused", "fails"])
async def test_not_once_a_tool_of_the_reply_has_run(faults, outcome):
    line, model = await start(faults, "calls", outcome)
    line.session.generate_reply()
    await settle(30)
    assert (len(model.requests), line.payments) == (2, 1)
    await line.end()


@pytest.mark.parametrize("outcome", ["refused", "fails"])
@pytest.mark.parametrize("what", ["sound", "interrupt", "say", "handoff", "close"])
async def test_not_once_someone_else_has_acted(faults, outcome, what):
    line, model = await start(faults, outcome)
    session = line.session
    session.generate_reply(instructions="first")
    await settle(0.3)
    if what == "sound":
        model.sessions[0].emit("input_speech_started", llm.InputSpeechStartedEvent())
    {
        "interrupt": session.interrupt,
        "say": lambda: session.say("Sorry."),
        "handoff": lambda: session.update_agent(Agent(instructions="")),
        "close": session.shutdown,
    }.get(what, list)()
    await settle(30)
    assert model.requests == ["first"]
    await line.end()


async def test_not_when_the_caller_speaks_over_an_uninterruptible_reply(faults):
    line, model = await start(faults, "fails")
    line.session.generate_reply(instructions="first", allow_interruptions=False)
    await settle(0.1)
    await speak_unheard(line.session, 0.2)
    await settle(30)
    assert model.requests.count("first") == 1
    await line.end()


async def test_a_node_whose_reads_time_out_still_gets_the_whole_reply(faults):
    class Impatient(Agent):
        async def realtime_audio_output_node(self, audio, model_settings):
            while True:
                try:
                    yield await asyncio.wait_for(anext(audio), 0.5)
                except asyncio.TimeoutError:
                    continue
                except StopAsyncIteration:
                    return

    line, model = await start(faults)
    line.session.update_agent(Impatient(instructions=""))
    await settle()
    model.sessions[-1]._speak = lambda _: audio
    audio = utils.aio.Chan()
    speech = line.session.generate_reply()
    for _ in range(3):
        await settle()
        audio.send_nowait(tone())
    audio.close()
    await speech
    assert line.speaker.played == pytest.approx(0.3)
    await line.end()


async def test_a_unit_tests_text_model_needs_no_audio_stream(faults):
    async def reply():
        (modalities := asyncio.Future()).set_result(["text"])
        message = llm.MessageGeneration("item", each("Hello."), None, modalities)
        return llm.GenerationCreatedEvent(each(message), each(), user_initiated=True)

    line, model = await start(faults)
    model.sessions[0]._reply = reply
    await line.session.generate_reply()
    assert line.replies == ["Hello."]
    await line.end()


@pytest.mark.parametrize("after", [0, 0.6, 10])
@pytest.mark.parametrize("listens_to", ["session", "model"])
async def test_the_applications_own_retry_is_not_doubled(faults, after, listens_to):
    line, model = await start(faults, "fails")
    emitter = line.session if listens_to == "session" else model.sessions[0]
    later = asyncio.get_running_loop().call_later
    emitter.on("error", lambda _: later(after, line.session.generate_reply))
    line.session.generate_reply()
    await settle(30)
    assert line.replies == ["All right then."]
    await line.end()


@regression
async def test_an_error_handler_that_was_not_told_stands_in_nobodys_way(faults):
    line, _ = await start(faults, "refused")
    line.session.on("error", lambda _: line.session.generate_reply())
    await line.session.generate_reply()
    assert line.replies == ["All right then."]
    await line.end()


@pytest.mark.parametrize(
    "body",
    [
        SimpleNamespace(code="content_policy_violation"),
        SimpleNamespace(code="content_filter"),
        SimpleNamespace(code="invalid_value", event_id="another request"),
    ],
)
async def test_not_after_a_refusal_on_purpose_nor_for_another_requests_error(faults, body):
    line, model = await start(faults, "fails")
    model.error_body = body
    line.session.generate_reply()
    await settle(30)
    assert len(model.requests) == 1
    await line.end()


@regression
@pytest.mark.parametrize("outcome", ["refused", "fails"])
async def test_an_outage_plan_does_not_double_it(faults, outcome):
    line, model = await start(faults, outcome)
    set_outage_plan(line.session, OutagePlan())
    await line.say("hello", wait=20)
    assert (len(model.requests), line.replies) == (2, ["All right then."])
    await line.end()


@pytest.mark.skipif(before("1.6.5"), reason="no adapter")
@pytest.mark.parametrize("start_takes", [0, 2])
async def test_a_fallback_adapters_retry_is_not_doubled(faults, start_takes):
    primary, backup = Model(faults, "fails"), Model(faults)
    line, _ = await start(faults, llm=llm.RealtimeModelFallbackAdapter([primary, backup]))
    faults.delay("realtime.update", start_takes)
    line.session.generate_reply()
    await settle(0.15)
    primary.disconnect()
    await settle(30)
    assert len(primary.requests) == 1
    assert len(backup.requests) == len(line.replies) <= 1
    await line.end()


async def close_after(faults, script, due=None):
    """Returns how long the close took, and what the caller said. `due` is the last transcript's."""
    line, model = await start(faults, session_close_transcript_timeout=2)
    session = model.sessions[0]

    def transcribe(text, is_final=True):
        words = llm.InputTranscriptionCompleted(text, text, is_final=is_final)
        session.emit("input_audio_transcription_completed", words)

    for step in script.split():
        if step == "start":
            session.emit("input_speech_started", llm.InputSpeechStartedEvent())
        elif step in ("stop", "untranscribed"):
            session.emit("input_speech_stopped", llm.InputSpeechStoppedEvent(step == "stop"))
        elif step == "commit":
            session.chat_ctx.add_message(role="user", content=[])
        elif step in ("partial", "final"):
            transcribe(step, step == "final")
        elif step == "dies":
            model.disconnect()
        else:
            await settle(6)

    def last_words():
        session.chat_ctx.items.clear()
        transcribe("last")

    if due:
        asyncio.get_running_loop().call_later(due, last_words)
    began = now()
    await line.end()
    return pytest.approx(now() - began, abs=0.01), line.said_by("user")


@regression
@pytest.mark.parametrize(
    "script",
    ["start stop", "commit", "partial", "start stop start final stop", "stop wait start stop"],
)
async def test_the_close_waits_for_a_transcript_that_is_owed(faults, script):
    took, said = await close_after(faults, script, due=0.5)
    assert (took, said[-1:]) == (0.5, ["last"])


@regression
async def test_but_not_for_ever(faults):
    assert await close_after(faults, "start stop") == (2, [])


@pytest.mark.parametrize(
    "script",
    [
        "",
        "start",
        "start stop partial final",
        "start final stop",
        "start untranscribed",
        "start stop wait",
        "start stop wait start stop final",
        "start stop dies",
    ],
)
async def test_a_close_that_is_owed_nothing_takes_no_time(faults, script):
    took, _ = await close_after(faults, script)
    assert took == 0
