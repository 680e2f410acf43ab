"""Turns that the STT never ends. The tests that are no `regression` hold on stock too."""

import random

import pytest
from livekit.agents import Agent, llm, stt
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import ScriptedSTT, make_sound, speak_unheard
from midcall.line import Line
from midcall.turns import tool
from support import events, our_timers, settle

regression = pytest.mark.regression
INTERIM, FINAL = "interim_transcript", "final_transcript"
BY_STT = {"turn_detection": "stt"}


async def stuck(faults, words="book a table", *, agent=None, provider=None, **options):
    """The caller has just stopped speaking, and the STT has given only interim words."""
    provider = provider or ScriptedSTT(faults)
    line = await Line(faults, **{"stt": provider} | options).start(agent)
    line.send = provider.send
    await speak_unheard(line.session)
    line.send(INTERIM, words)
    return line


@regression
@pytest.mark.parametrize("options", [{}, {"vad": None}, {"turn_handling": BY_STT}])
async def test_the_turn_ends_after_six_seconds(faults, options):
    line = await stuck(faults, **options)
    for _ in range(5):
        await settle(1.1)
        line.send(INTERIM, "book a table")  # saying it again is no progress
    assert line.said_by("user") == []
    await settle(3)
    assert line.answered == ["book a table"]
    await line.end()


@regression
@pytest.mark.parametrize("options", [{}, {"vad": None}])
async def test_final_words_with_no_end_of_speech(faults, options):
    line = await stuck(faults, turn_handling=BY_STT, **options)
    line.send("start_of_speech")
    line.send(FINAL, "Book a table.")
    await settle(5.5)
    assert line.said_by("user") == []
    await settle(3)
    assert line.answered == ["Book a table."]
    line.send("end_of_speech")
    await settle(10)
    assert line.answered == line.said_by("user") == ["Book a table."]

    line.send("start_of_speech")
    line.send(FINAL, "Book a table.")  # the late end of speech has not ended this one
    await settle(3)
    assert len(line.said_by("user")) == 1
    line.send("end_of_speech")
    await settle(3)
    assert len(line.answered) == 2
    await line.end()


@pytest.mark.parametrize("after", [6.1, 6.7, 12])
@pytest.mark.parametrize(
    ("interim", "late", "is_news"),
    [
        pytest.param("book a table", "Book a table.", False, marks=regression),
        pytest.param("我要订位", "我要订位。", False, marks=regression),
        ("pay fifteen", "Pay fifty.", True),
        ("pay sixty", "Pay six.", True),
        ("pay 150", "Pay 1.50.", True),
        ("yes", "Yes, but not today.", True),
    ],
)
async def test_a_late_transcript_counts_only_if_it_differs(faults, after, interim, late, is_news):
    line = await stuck(faults, interim)
    await settle(after)
    line.send(INTERIM, late)
    line.send(FINAL, late)
    await settle(20)
    await line.end()
    said = line.said_by("user")
    assert said in ([[interim, late], [late]] if is_news else [[interim]])


class Till(Agent):
    """Its model pays what the caller last said, and tries again if that fails."""

    asks_first = False

    def __init__(self, faults):
        model, self.paid, self._words = fakes.LLM(faults), [], ""
        model._answer = self._answer
        super().__init__(instructions="", llm=model, tools=[tool("pay", self._pay)])

    async def _answer(self, chat_ctx, _):
        if self.asks_first:
            self.asks_first = False
            return ["Shall I pay?"]
        self._words = [m.text_content for m in chat_ctx.messages() if m.role == "user"][-1]
        last, *earlier = reversed(chat_ctx.items)
        failed_once = getattr(last, "is_error", False) and earlier[1].type == "message"
        return [fakes.ToolCall("pay") if last.type == "message" or failed_once else "Well."]

    async def _pay(self):
        self.paid.append(self._words.lower().strip("."))
        return "paid"


@pytest.mark.parametrize("after", [6.05, 8, 14, 40])
@pytest.mark.parametrize("late", ["Pay fifteen.", "Pay fifty.", "Pay fifteen tomorrow.", "", None])
@pytest.mark.parametrize("handling", [{}, BY_STT])
async def test_a_tool_runs_once_and_only_on_the_stts_own_words(faults, after, late, handling):
    faults.delay("llm.request", 0.3)
    till = Till(faults)
    line = await stuck(faults, "pay fifteen", agent=till, turn_handling=handling)
    await settle(after + bool(handling))
    assert till.paid == []
    if late is not None:
        line.send(FINAL, late)
        line.send("end_of_speech")
    await settle(30)
    assert till.paid == ([late.lower().strip(".")] if late else [])
    await line.end()


@pytest.mark.parametrize("pause", [8, 20])
@pytest.mark.parametrize("is_heard", [False, True])
async def test_half_a_sentence_sets_off_no_tool(faults, pause, is_heard):
    till = Till(faults)
    line = await stuck(faults, "yes", agent=till, turn_handling=BY_STT)
    line.send(FINAL, "Yes.")
    await settle(pause)
    if is_heard:
        await speak_unheard(line.session)
    line.send(FINAL, "But only half.")
    line.send("end_of_speech")
    await settle(30)
    assert [words.endswith("but only half") for words in till.paid] == [True]
    await line.end()


@pytest.mark.parametrize("late", ["Yes.", "Yes please."])
async def test_late_words_do_not_answer_what_the_agent_has_asked_since(faults, late):
    till = Till(faults)
    till.asks_first = True
    line = await stuck(faults, "yes", agent=till)
    await settle(10)
    line.send(FINAL, late)
    await settle(3)
    assert (line.replies[0], till.paid) == ("Shall I pay?", [])
    await line.say("go ahead")
    assert till.paid == ["go ahead"]
    await line.end()


async def test_a_late_end_of_speech_lets_the_tool_run(faults):
    till = Till(faults)
    line = await stuck(faults, "yes", agent=till, turn_handling=BY_STT)
    line.send(FINAL, "Yes.")
    await settle(9)
    line.send("end_of_speech")
    await settle(30)
    assert (till.paid, line.said_by("user")) == (["yes"], ["Yes."])
    await line.end()


@pytest.mark.parametrize("event", ["user_input_transcribed", "conversation_item_added"])
async def test_a_handler_that_may_pay_or_mask_gets_no_guessed_words(faults, event):
    line = await stuck(faults, "pay fifteen")
    await settle()
    seen = events(line.session, event)
    await settle(20)
    assert seen == []
    await line.end()


@pytest.mark.parametrize("drain", [False, True])
async def test_a_tool_that_waits_for_the_stt_does_not_hold_up_the_close(faults, drain):
    till = Till(faults)
    line = await stuck(faults, agent=till)
    await settle(7)
    line.session.shutdown(drain=drain)
    await settle(1)
    assert (len(line.closes), till.paid) == (1, [])


@regression
@pytest.mark.parametrize("comes_late", [False, True])
@pytest.mark.parametrize("next_words", ["no", "no thanks", "yes"])
async def test_the_next_turn_is_whole(faults, next_words, comes_late):
    line = await stuck(faults, "no")
    await settle(10)
    await speak_unheard(line.session)
    if comes_late:
        line.send(FINAL, "No.")
    line.send(INTERIM, next_words)
    line.send(FINAL, next_words)
    await settle(10)
    assert line.answered == ["no", next_words]
    await line.end()


@regression
@pytest.mark.parametrize("options", [{}, {"vad": None}])
async def test_later_words_that_are_only_alike_are_whole(faults, options):
    line = await stuck(faults, **options)
    await settle(25)
    await line.say("book a flight")
    assert line.answered == ["book a table", "book a flight"]
    await line.end()


@regression
async def test_quiet_counts_from_the_end_of_the_callers_sound(faults):
    line = await stuck(faults)
    await speak_unheard(line.session, 20)
    await settle(5.5)
    assert line.said_by("user") == []
    await settle(3)
    assert line.answered == ["book a table"]
    await line.end()


@regression
@pytest.mark.parametrize("whose", ["application", "provider", "adapter"])
async def test_a_longer_limit_is_waited_for(faults, whose):
    provider, options = ScriptedSTT(faults), {}
    if whose == "provider":
        provider.eot_timeout_ms = 10_000
    elif whose == "adapter":
        options["stt"] = stt.FallbackAdapter([provider])
    else:
        options["turn_handling"] = {"endpointing": {"max_delay": 10}}
    line = await stuck(faults, provider=provider, **options)
    await settle(9.9)
    assert line.said_by("user") == []
    await settle(4)
    assert line.answered == ["book a table"]
    await line.end()


class Masking(Agent):
    async def stt_node(self, audio, model_settings):
        async for event in Agent.default.stt_node(self, audio, model_settings):
            if event.type != stt.SpeechEventType.FINAL_TRANSCRIPT:
                yield event


class Acting(Agent):
    async def on_user_turn_completed(self, turn_ctx, new_message):
        """It could pay, or mask only the digits that a final transcript has."""


class Routing(Agent):
    def llm_node(self, *args):
        return super().llm_node(*args)


class Graph(fakes.LLM):
    """It could run tools of its own."""


class Remote(llm.ProviderTool):
    """The provider runs it, so nothing can make it wait."""


class Filter(stt.STT):
    def __init__(self, inner):
        super().__init__(capabilities=inner.capabilities)
        self.inner, self.stream = inner, inner.stream

    async def _recognize_impl(self, *_, **__):
        raise NotImplementedError


@pytest.mark.parametrize(
    "how",
    ["node", "wrapper", "provider", "manual", "hook", "llm_node", "graph", "realtime", "toolset"],
)
@pytest.mark.parametrize("handling", [{}, BY_STT])
async def test_words_that_may_be_held_back_or_acted_on_start_no_turn(faults, how, handling):
    provider, options = ScriptedSTT(faults), {"turn_handling": handling}
    provider.redact = ["pci"] if how == "provider" else []
    options |= {
        "node": {"agent": Masking(instructions="")},
        "hook": {"agent": Acting(instructions="")},
        "llm_node": {"agent": Routing(instructions="")},
        "graph": {"llm": Graph(faults)},
        "toolset": {"tools": [llm.Toolset(id="shop", tools=[Remote(id="order")])]},
        "realtime": {"llm": fakes.RealtimeModel(faults)},
        "wrapper": {"stt": Filter(provider)},
        "manual": {"turn_handling": {"turn_detection": "manual"}},
    }.get(how, {})
    line = await stuck(faults, "4111 1111", provider=provider, **options)
    await settle(60)
    assert line.session.history.messages() == []
    await line.end()


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda line: line.send(FINAL, ""),
        lambda line: line.send(INTERIM, ""),
        lambda line: line.session.clear_user_turn(),
        lambda line: line.session.input.set_audio_enabled(False),
        lambda line: line.session.say("Shall I charge the card?"),
        lambda line: line.session.say("Shall I charge the card? " * 20),
        lambda line: line.session.update_agent(Agent(instructions="")),
    ],
)
async def test_words_that_are_taken_back_or_overtaken_start_no_turn(faults, meanwhile):
    line = await stuck(faults, "yes")
    await settle(2)
    meanwhile(line)
    await settle(60)
    assert line.said_by("user") == []
    await line.end()


async def test_words_that_the_vad_did_not_hear_start_no_turn(faults):
    line = await Line(faults, stt=ScriptedSTT(faults)).start()
    line.session.stt.send(INTERIM, "the")
    await settle(60)
    assert line.said_by("user") == []
    await line.end()


@pytest.mark.parametrize("seed", range(8))
async def test_a_slow_but_healthy_stt_decides_every_turn(faults, seed):
    rng, by_stt, said = random.Random(seed), seed % 2, []
    line = Line(faults, stt=ScriptedSTT(faults), turn_handling=BY_STT if by_stt else {})
    send = (await line.start()).session.stt.send
    for _ in range(4):
        words = rng.choices(["yes", "no", "two"], k=rng.randint(1, 3))
        make_sound(line.session)
        for count in range(len(words)):
            await settle(rng.uniform(0.1, 9))
            send(INTERIM, " ".join(words[: count + 1]))
        make_sound(line.session, 0)
        await settle(rng.uniform(0, 5.9))
        said.append(" ".join(words).capitalize() + ".")
        send(FINAL, said[-1])
        await settle(rng.uniform(0, 5.9))
        send("end_of_speech")
        await settle(rng.uniform(3, 20))
    assert line.answered == line.said_by("user") == said
    await line.end()


@regression
async def test_the_wait_for_a_turns_end_stops_with_the_turn(faults):
    line = await stuck(faults)
    await settle(1)
    waiting = len(our_timers())
    line.session.clear_user_turn()
    assert len(our_timers()) == waiting - 1
    await line.end()
    assert our_timers() == []
