"""Turns that the STT never ends. The tests that are no `regression` hold on stock too."""

import random

import pytest
from livekit.agents import Agent, stt
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import ScriptedSTT, make_sound, speak_unheard
from midcall.line import Line
from support import settle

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


@regression
@pytest.mark.parametrize("after", [6.1, 6.7, 12])
@pytest.mark.parametrize(
    ("interim", "late", "more"),
    [
        ("book a table", ["Book a table."], []),
        ("book a table", ["Book a", "table."], []),
        ("twenty five", ["25."], []),
        ("i'm gonna pay", ["I'm going to pay."], []),
        ("book a tay", ["Book a table for two."], ["for two."]),
        ("我要订位", ["我要订位。"], []),
    ],
)
async def test_a_late_transcript_does_not_repeat_the_turn(faults, after, interim, late, more):
    line = await stuck(faults, interim)
    await settle(after)
    for kind, words in [(INTERIM, late[0]), *((FINAL, words) for words in late)]:
        line.send(kind, words)
    await settle(20)
    await line.end()
    assert " ".join(line.said_by("user")) == " ".join([interim, *more])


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
@pytest.mark.parametrize("whose", ["application", "provider"])
async def test_a_longer_limit_is_waited_for(faults, whose):
    provider, handling = ScriptedSTT(faults), {}
    if whose == "provider":
        provider.eot_timeout_ms = 10_000
    else:
        handling = {"endpointing": {"max_delay": 10}}
    line = await stuck(faults, provider=provider, turn_handling=handling)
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


class Filter(stt.STT):
    def __init__(self, inner):
        super().__init__(capabilities=inner.capabilities)
        self.inner, self.stream = inner, inner.stream

    async def _recognize_impl(self, *_, **__):
        raise NotImplementedError


@pytest.mark.parametrize("how", ["node", "wrapper", "provider", "manual"])
@pytest.mark.parametrize("handling", [{}, BY_STT])
async def test_words_that_may_be_held_back_on_purpose_start_no_turn(faults, how, handling):
    provider, options = ScriptedSTT(faults), {"turn_handling": handling}
    provider.redact = ["pci"] if how == "provider" else []
    options |= {
        "node": {"agent": Masking(instructions="")},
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


@pytest.mark.parametrize("model_decides", [pytest.param(False, marks=regression), True])
async def test_with_a_realtime_model_only_if_the_session_takes_turns(faults, model_decides):
    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = model_decides
    model.capabilities.user_transcription = False
    line = await stuck(faults, llm=model)
    await settle(10)
    assert len(line.replies) == (0 if model_decides else 1)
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
