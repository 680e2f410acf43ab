"""The caller speaks during a handoff: what is kept, and what must stay out as it does on stock."""

import asyncio
import functools
import random
import re

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from call_rig import said, say
from midcall.turns import Clerk, Plain, PlainErrand, awaiting
from support import events, reached, settle

CARD = "4242 4242 4242 4242"


def mask(text):
    return re.sub(r"\d", "*", text)


class MasksInNode(Plain):
    async def stt_node(self, audio, model_settings):
        async for event in Agent.default.stt_node(self, audio, model_settings):
            for alternative in event.alternatives:
                alternative.text = mask(alternative.text)
            yield event


class MasksInHook(Plain):
    async def on_user_turn_completed(self, turn_ctx, new_message):
        new_message.content = [mask(new_message.text_content)]


class MasksInSecondBase(type("Front", (Plain,), {}), MasksInHook):
    pass


class MasksUnderUpstreamsName(Plain):
    @functools.wraps(Agent.on_user_turn_completed)
    async def on_user_turn_completed(self, turn_ctx, new_message):
        new_message.content = [mask(new_message.text_content)]


def masks_on_the_object(faults, name):
    agent = Plain(faults, name)
    agent.on_user_turn_completed = functools.partial(MasksInHook.on_user_turn_completed, agent)
    return agent


def leaves_masking_to_its_provider(faults, name):
    return Plain(faults, name, stt=fakes.STT(faults, name="redacting"))


MASKS = [MasksInNode, MasksInHook, MasksInSecondBase, MasksUnderUpstreamsName, masks_on_the_object]


async def leaving_slowly(faults, first, *following, **options):
    """Returns while the first agent's `on_exit` runs."""
    session = fakes.offline_session(faults, **options)
    await session.start(first)
    faults.delay("a.on_exit", 3)
    for agent in following:
        session.update_agent(agent)
    await reached(faults, "a.on_exit")
    return session


async def speak(faults, session, words, *, finished=True):
    heard = faults.visits("stt.transcript")
    if finished:
        session.input.audio.say(words)
    else:
        session.input.audio._frames.put_nowait(fakes.speech(words))
    await reached(faults, "stt.transcript", heard + 1)
    await settle(10)


@pytest.mark.regression
@pytest.mark.parametrize("finished", [True, False])
async def test_words_go_to_the_history_and_nowhere_else(faults, finished):
    session = fakes.offline_session(faults)
    await session.start(first := Plain(faults, "a"))
    await say(session, "billing")
    emitted, emit = [], session.emit
    session.emit = lambda event, arg: (emitted.append(arg), emit(event, arg))
    faults.delay("a.on_exit", 3)
    session.update_agent(second := Plain(faults, "b", chat_ctx=first.chat_ctx))
    await speak(faults, session, "it is urgent", finished=finished)

    assert said(session.history, "user") == ["billing", "it is urgent"]
    assert said(first.chat_ctx, "user") == said(second.chat_ctx, "user") == ["billing"]
    added = [event.item.type for event in emitted if event.type == "conversation_item_added"]
    assert added == ["agent_handoff"]
    assert faults.visits("llm.request") == 1
    await session.aclose()


@pytest.mark.regression
@pytest.mark.parametrize("seed", range(12))
async def test_every_word_that_was_transcribed_is_kept_once_and_in_order(faults, seed):
    chance = random.Random(seed)
    session = fakes.offline_session(faults)
    heard = events(session, "user_input_transcribed")
    await session.start(Plain(faults, "a", tools=[fakes.Toolset(faults, name="old")]))
    faults.delay("a.on_exit", chance.choice([2, 3.5]))
    for point in ("old.close", "toolset.setup"):
        faults.delay(point, chance.choice([0, 1, 2.5]))
    following = Plain(faults, "b", tools=[fakes.Toolset(faults)])
    asyncio.get_running_loop().call_later(chance.uniform(0, 3), session.update_agent, following)
    for n in range(14):
        await say(session, f"w{n}", chance.choice([0.3, 0.8, 1.3]))
    await settle(20)

    assert " ".join(said(session.history, "user")).split() == [e.transcript for e in heard]
    await session.aclose()


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("masking", [*MASKS, leaves_masking_to_its_provider])
async def test_no_digits_get_past_the_mask_of_the_next_agent(faults, masking, finished):
    session = await leaving_slowly(faults, Plain(faults, "a"), masking(faults, "b"))
    await speak(faults, session, CARD, finished=finished)
    assert (session.current_agent.name, said(session.history)) == ("b", [])
    await session.aclose()


@pytest.mark.parametrize("masking", MASKS)
async def test_nor_past_that_of_the_agent_that_is_leaving(faults, masking):
    session = await leaving_slowly(faults, masking(faults, "a"), Plain(faults, "b"))
    await speak(faults, session, CARD)
    assert said(session.history) == []
    await session.aclose()


@pytest.mark.parametrize("place", range(3))
async def test_nor_past_that_of_any_agent_in_a_queue_of_handoffs(faults, place):
    queue = [(MasksInNode if n == place else Plain)(faults, str(n)) for n in range(3)]
    session = await leaving_slowly(faults, Plain(faults, "a"), *queue)
    await speak(faults, session, CARD)
    assert said(session.history) == []
    await session.aclose()


@pytest.mark.parametrize("register", ["on", "once"])
async def test_nor_past_a_handler_that_masks_each_item_as_it_is_added(faults, register):
    def mask_item(event):
        if event.item.type == "message":
            event.item.content = [mask(event.item.text_content)]

    session = await leaving_slowly(faults, Plain(faults, "a"), Plain(faults, "b"))
    getattr(session, register)("conversation_item_added", mask_item)
    await speak(faults, session, CARD)
    assert said(session.history) == []
    await session.aclose()


@pytest.mark.parametrize("then_hands_off", [False, True])
async def test_what_is_said_after_drain_is_not_recorded(faults, then_hands_off):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    await session.drain()
    await speak(faults, session, "this is for the nurse")
    if then_hands_off:
        await speak(faults, session, "and so is this", finished=False)
        session.update_agent(Plain(faults, "b"))
        await reached(faults, "b.on_enter")
    assert said(session.history) == []
    await session.aclose()


@pytest.mark.parametrize("own_stt", [False, True])
@pytest.mark.parametrize("kind", [Plain, PlainErrand])
async def test_a_yes_to_the_last_agent_does_not_answer_the_next_ones_question(
    faults, kind, own_stt
):
    options = {"stt": fakes.STT(faults)} if own_stt else {}
    consent = kind(faults, "consent", tools=[fakes.Toolset(faults)], **options)
    faults.delay("toolset.setup", 1)
    faults.call("consent.on_enter", lambda: session.say("May we record this call?"))
    session = fakes.offline_session(faults, [fakes.ToolCall("errand")])
    await session.start(Plain(faults, "a", tools=[awaiting(consent)]))
    if kind is Plain:
        session.update_agent(consent)
    else:
        session.generate_reply()
    await reached(faults, "toolset.setup")
    await say(session, "yes please", 10)

    spoken = [(m.text_content, m.interrupted) for m in session.history.messages()]
    assert spoken == [("May we record this call?", False)]
    assert said(consent.chat_ctx, "user") == []
    await session.aclose()


@pytest.mark.parametrize("same_model", [True, False])
async def test_a_realtime_model_is_sent_nothing_from_before_its_agent_started(faults, same_model):
    session = fakes.offline_session(faults, llm=fakes.RealtimeModel(faults))
    await session.start(Plain(faults, "a"))
    options = {} if same_model else {"llm": fakes.RealtimeModel(faults)}
    faults.delay("toolset.setup", 3)
    session.update_agent(Plain(faults, "b", tools=[fakes.Toolset(faults)], **options))
    await reached(faults, "toolset.setup")
    await say(session, "yes please", 10)
    assert (said(session.history), faults.visits("realtime.reply")) == ([], 0)
    await session.aclose()


async def test_words_on_the_way_back_from_a_task_stay_out(faults):
    session, task = fakes.offline_session(faults), PlainErrand(faults, "task")
    faults.call("a.on_enter", lambda: task)
    await session.start(Plain(faults, "a"))
    await reached(faults, "task.on_enter")
    faults.delay("task.on_exit", 3)
    task.complete(None)
    await reached(faults, "task.on_exit")
    await speak(faults, session, CARD, finished=False)
    assert said(session.history) == []
    await session.aclose()


async def test_a_manual_turn_that_was_not_committed_stays_out(faults):
    manual = {"turn_handling": {"turn_detection": "manual"}}
    session = await leaving_slowly(faults, Plain(faults, "a"), Plain(faults, "b"), **manual)
    await speak(faults, session, "never mind")
    assert said(session.history) == []
    await session.aclose()


async def test_a_turn_whose_reply_began_before_the_handoff_is_not_doubled(faults):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    session.once("speech_created", lambda _: session.update_agent(Plain(faults, "b")))
    await say(session, "two pizzas", 10)
    assert (faults.visits("b.on_enter"), said(session.history, "user")) == (1, ["two pizzas"])
    await session.aclose()


async def test_a_hang_up_during_a_handoff_keeps_the_words_once(faults):
    session = await leaving_slowly(faults, Plain(faults, "a"), Plain(faults, "b"))
    await say(session, "bye", 0.1)
    await session.aclose()
    assert said(session.history) == ["bye"]


async def test_an_agents_class_is_left_as_it_was_written(faults):
    class Own(Clerk):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            await faults.at("hook")

    hook, session = Own.on_user_turn_completed, fakes.offline_session(faults)
    await session.start(Own(faults, "a"))
    await say(session, "hello")
    assert (faults.visits("hook"), Own.on_user_turn_completed) == (1, hook)
    await session.aclose()
