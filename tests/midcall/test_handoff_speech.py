"""The caller speaks at each moment of a handoff."""

import asyncio
import random

import pytest
from livekit.agents import StopResponse
from livekit.plugins import faults as fakes

from midcall.turns import Clerk, Plain, PlainErrand, awaiting, clash, said, say
from support import before, events, reached, settle


def slow_starter(faults, seconds=3, *, tools=(), **options):
    faults.delay("toolset.setup", seconds)
    return Plain(faults, "b", tools=[fakes.Toolset(faults), *tools], **options)


@pytest.mark.regression
@pytest.mark.parametrize("seed", range(16))
async def test_every_word_is_kept_once_and_in_order(faults, seed):
    chance = random.Random(seed)
    session = fakes.offline_session(faults)
    added = events(session, "conversation_item_added")
    await session.start(Plain(faults, "a", tools=[fakes.Toolset(faults, name="old")]))
    for point in ("a.on_exit", "old.close"):
        faults.delay(point, chance.choice([0, 1, 2.5]))
    own_stt = {"stt": fakes.STT(faults)} if seed % 2 else {}
    following = slow_starter(faults, 2, **own_stt)
    asyncio.get_running_loop().call_later(chance.uniform(0, 3), session.update_agent, following)
    words = [f"w{n}" for n in range(14)]
    for word in words:
        await say(session, word, chance.choice([0.3, 0.8, 1.3]))
    await settle(20)

    assert " ".join(said(session.history, "user")).split() == words
    announced = [e.item.text_content for e in added if getattr(e.item, "role", "") == "user"]
    assert sorted(" ".join(announced).split()) == sorted(words)
    await session.aclose()


@pytest.mark.regression
async def test_a_turn_that_a_handoff_overtakes_is_kept_as_its_hook_left_it(faults):
    session = fakes.offline_session(faults)
    await session.start(first := Clerk(faults, "a"))
    await session.say("Your card?")
    following = Clerk(faults, "b", chat_ctx=first.chat_ctx)

    async def redact():
        await settle(2)
        first.message.content = ["my card is ****"]

    faults.call("a.on_turn", redact)
    await say(session, "my card is 4242", 0)
    await reached(faults, "a.on_turn")
    session.update_agent(following)
    await settle(5)
    assert said(session.history) == said(following.chat_ctx) == ["Your card?", "my card is ****"]
    await session.aclose()


@pytest.mark.parametrize("error", [StopResponse(), ValueError()])
async def test_a_turn_that_the_hook_refuses_stays_out(faults, error):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))

    async def refuse():
        await settle(2)
        raise error

    faults.call("a.on_turn", refuse)
    await say(session, "secret", 0)
    await reached(faults, "a.on_turn")
    session.update_agent(Clerk(faults, "b"))
    await settle(5)
    assert (faults.visits("b.on_enter"), said(session.history)) == (1, [])
    await session.aclose()


@pytest.mark.regression
async def test_words_said_on_the_way_to_a_task_and_back_reach_the_parent(faults):
    task = PlainErrand(faults, "task", tools=[fakes.Toolset(faults)])
    session = fakes.offline_session(faults, [fakes.ToolCall("errand")])
    await session.start(parent := Plain(faults, "a", tools=[awaiting(task)]))
    for point in ("toolset.setup", "task.on_exit", "toolset.close"):
        faults.delay(point, 2)
    await say(session, "one", 0)
    await reached(faults, "toolset.setup")
    await say(session, "two")
    task.complete(None)
    await reached(faults, "task.on_exit")
    await say(session, "three", 10)

    assert said(session.history, "user") == ["one", "two", "three"]
    answered_by_task = before("1.8.2")
    assert said(parent.chat_ctx, "user") == ["one", "two"] + ([] if answered_by_task else ["three"])
    await session.aclose()


@pytest.mark.regression
async def test_half_a_sentence_is_kept(faults):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    session.input.audio._frames.put_nowait(fakes.speech("I would like"))  # and no silence
    await reached(faults, "stt.transcript")
    await settle()
    session.update_agent(Plain(faults, "b"))
    await settle()
    assert said(session.history) == ["I would like"]
    await session.aclose()


async def test_a_manual_turn_that_was_not_committed_stays_out(faults):
    session = fakes.offline_session(faults, turn_handling={"turn_detection": "manual"})
    await session.start(Plain(faults, "a"))
    await say(session, "never mind")
    session.update_agent(Clerk(faults, "b"))
    await settle()
    assert (faults.visits("stt.transcript"), said(session.history)) == (1, [])
    await session.aclose()


@pytest.mark.regression
@pytest.mark.parametrize("same_model", [True, False])
async def test_a_realtime_model_hears_what_was_said_while_it_started(faults, same_model):
    session = fakes.offline_session(faults, llm=fakes.RealtimeModel(faults))
    await session.start(Clerk(faults, "a"))
    options = {} if same_model else {"llm": fakes.RealtimeModel(faults)}
    session.update_agent(slow_starter(faults, **options))
    await reached(faults, "toolset.setup")
    await say(session, "hello?", 10)
    assert said(session.history) == ["hello?", "All right then."]
    await session.aclose()


@pytest.mark.regression
async def test_audio_held_for_an_agent_that_fails_goes_to_the_one_before(faults):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))
    session.update_agent(slow_starter(faults, tools=clash(), stt=fakes.STT(faults)))
    await reached(faults, "toolset.setup")
    await say(session, "hello?", 10)
    assert said(session.history) == ["hello?", "All right then."]
    await session.aclose()


@pytest.mark.regression
@pytest.mark.parametrize(("own_stt", "kept"), [(True, 49), (False, 80)])
async def test_only_a_new_stream_has_a_limit_of_ten_seconds(faults, own_stt, kept):
    session = fakes.offline_session(faults)
    await session.start(Clerk(faults, "a"))
    session.update_agent(slow_starter(faults, 20, **{"stt": fakes.STT(faults)} if own_stt else {}))
    await reached(faults, "toolset.setup")
    words = [f"w{n}" for n in range(80)]
    for word in words:
        await say(session, word, 0.2)
    await settle(20)
    heard = " ".join(said(session.history, "user")).split()
    assert heard in (words[-kept:], words[-kept - 1 :])
    await session.aclose()


async def test_a_hang_up_during_a_handoff_keeps_the_words_once(faults):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    faults.delay("a.on_exit", 3)
    session.update_agent(Clerk(faults, "b"))
    await say(session, "bye", 0.1)
    await session.aclose()
    assert said(session.history) == ["bye"]
