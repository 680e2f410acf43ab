"""Programs that work on stock, and that a fix for handoffs or tool calls could break."""

import asyncio
import time

import pytest
from livekit.agents import Agent, llm, vad
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall
from livekit.plugins.faults.audio import tone
from livekit.plugins.faults.vad import VADStream

from midcall.turns import (
    Clerk,
    Errand,
    Pipeline,
    Plain,
    Realtime,
    assert_answers,
    outputs,
    returning,
    said,
    say,
    tool,
)
from support import before, events, reached, settle

GREETING = "This call is recorded " * 8
streams = pytest.mark.parametrize("own_stt", [False, True])


async def start_slowly(faults, session, own_stt, on_enter):
    """Returns while a handoff waits for the new agent's toolset."""
    await session.start(Plain(faults, "a"))
    faults.delay("toolset.setup", 3)
    faults.call("b.on_enter", on_enter)
    options = {"stt": fakes.STT(faults)} if own_stt else {}
    session.update_agent(Plain(faults, "b", tools=[fakes.Toolset(faults)], **options))
    await reached(faults, "toolset.setup")


class Redacting(Plain):
    async def on_user_turn_completed(self, turn_ctx, new_message):
        new_message.content = [new_message.text_content.replace("4242", "****")]


@pytest.mark.parametrize("finished", [True, False])
async def test_no_words_get_past_a_hook_that_redacts(faults, finished):
    session = fakes.offline_session(faults)
    added = events(session, "conversation_item_added")
    await session.start(first := Redacting(faults, "a"))
    await say(session, "it starts 4242")
    faults.delay("a.on_exit", 3)
    session.update_agent(second := Redacting(faults, "b", chat_ctx=first.chat_ctx))
    session.input.audio._frames.put_nowait(fakes.speech("and ends 4242"))
    if finished:
        session.input.audio._frames.put_nowait(tone(level=0))
    await settle(10)

    assert faults.visits("stt.transcript") == 2
    assert "4242" not in str(said(session.history) + said(second.chat_ctx))
    assert not any("4242" in getattr(event.item, "content", [""])[0] for event in added)
    await session.aclose()


async def assert_redacted_in_handoff(faults, first, next_class):
    session = fakes.offline_session(faults)
    await session.start(first)
    await say(session, "I want to pay")
    faults.delay("a.on_exit", 3)
    heard = faults.visits("stt.transcript")
    session.update_agent(second := next_class(faults, "b", chat_ctx=first.chat_ctx))
    await say(session, "card 4242", 10)
    assert faults.visits("stt.transcript") == heard + 1
    assert "4242" not in str(said(session.history) + said(second.chat_ctx))
    await session.aclose()


async def test_no_words_get_past_the_hook_of_the_next_agent(faults):
    await assert_redacted_in_handoff(faults, Plain(faults, "a"), Redacting)


async def test_an_earlier_call_does_not_hide_the_hook_of_a_second_base_class(faults):
    class Front(Plain):
        pass

    class Pay(Front, Redacting):
        pass

    earlier = fakes.offline_session(faults)
    await earlier.start(Front(faults, "earlier"))
    await assert_answers(earlier)
    await earlier.aclose()
    await assert_redacted_in_handoff(faults, Pay(faults, "a"), Plain)


@pytest.mark.parametrize("first_words", [True, False])
async def test_an_agent_that_was_not_given_the_conversation_gets_none_of_it(faults, first_words):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    if not first_words:
        await say(session, "my diagnosis")
    faults.delay("a.on_exit", 3)
    session.update_agent(survey := Plain(faults, "b"))
    await say(session, "is private")
    assert (faults.visits("b.on_enter"), said(survey.chat_ctx)) == (1, [])
    await session.aclose()


@pytest.mark.parametrize("in_child_task", [False, True])
@pytest.mark.parametrize("by_context", [True, False])
async def test_a_turn_that_the_hook_passes_on_itself_is_not_doubled(
    faults, by_context, in_child_task
):
    class Router(Agent):
        async def on_user_turn_completed(self, turn_ctx, new_message):
            routing = self.route(turn_ctx, new_message.text_content)
            await (asyncio.gather(routing) if in_child_task else routing)

        async def route(self, turn_ctx, words):
            if by_context:
                turn_ctx.add_message(role="user", content=words)
            else:
                faults.call("b.on_enter", lambda: session.generate_reply(user_input=words))
            session.update_agent(Plain(faults, "b", chat_ctx=turn_ctx))

    session = fakes.offline_session(faults)
    await session.start(Router(instructions="Route."))
    await say(session, "two pizzas")
    assert said(session.current_agent.chat_ctx, "user") == ["two pizzas"]
    assert said(session.history).count("two pizzas") <= 1
    await session.aclose()


async def test_a_turn_whose_reply_began_before_the_handoff_is_not_doubled(faults):
    session = fakes.offline_session(faults)
    await session.start(Plain(faults, "a"))
    session.once("speech_created", lambda _: session.update_agent(Plain(faults, "b")))
    await say(session, "two pizzas", 10)
    assert (faults.visits("b.on_enter"), said(session.history, "user")) == (1, ["two pizzas"])
    await session.aclose()


async def test_a_hook_may_be_a_static_method(faults):
    class Static(Agent):
        @staticmethod
        async def on_user_turn_completed(turn_ctx, new_message):
            await faults.at("hook")

    session = fakes.offline_session(faults)
    await session.start(Static(instructions=""))
    await assert_answers(session)
    assert faults.visits("hook") == 1
    await session.aclose()


class InterruptingVAD(fakes.VAD):
    """Like a real one, it needs a moment, and then says how long the sound has lasted."""

    def stream(self):
        return _Stream(self)


class _Stream(VADStream):
    def _send(self, kind, speech):
        if kind == vad.VADEventType.END_OF_SPEECH:
            done, seconds = vad.VADEventType.INFERENCE_DONE, len(speech) / 10
            self._event_ch.send_nowait(vad.VADEvent(done, 0, time.time(), seconds, 0.0))
        super()._send(kind, speech)


@streams
async def test_a_cough_before_the_greeting_does_not_cut_it_off(faults, own_stt):
    session = fakes.offline_session(faults, vad=InterruptingVAD(faults))
    faults.delay("vad.frame", 0.005)
    await start_slowly(faults, session, own_stt, lambda: session.say(GREETING))
    for level in [1000] * 8 + [0] * 50:
        session.input.audio._frames.put_nowait(tone(level=level))
        await settle(0.1)
    await settle(10)
    assert [(m.role, m.interrupted) for m in session.history.messages()] == [("assistant", False)]
    await session.aclose()


@streams
async def test_a_greeting_that_mutes_the_caller_is_not_interrupted(faults, own_stt):
    async def greet():
        session.input.set_audio_enabled(False)
        await session.say(GREETING)
        session.input.set_audio_enabled(True)

    session = fakes.offline_session(faults)
    await start_slowly(faults, session, own_stt, greet)
    for _ in range(3):
        await say(session, "hello?", 0.5)
    await settle(10)
    assert [(m.role, m.interrupted) for m in session.history.messages()] == [("assistant", False)]
    await assert_answers(session)
    await session.aclose()


@streams
async def test_a_manual_turn_that_was_cancelled_during_a_handoff_stays_out(faults, own_stt):
    session = fakes.offline_session(faults, turn_handling={"turn_detection": "manual"})
    await start_slowly(faults, session, own_stt, settle)
    await say(session, "never mind", 1)
    session.clear_user_turn()
    await settle(5)
    await say(session, "two pizzas", 1)
    session.commit_user_turn()
    await settle(5)
    assert said(session.history, "user") == ["two pizzas"]
    await session.aclose()


@streams
async def test_words_between_two_tasks_do_not_stop_the_second(faults, own_stt):
    options = {"stt": fakes.STT(faults)} if own_stt else {}
    first = Errand(faults, "first", tools=[fakes.Toolset(faults)], **options)
    second = Errand(faults, "second")

    async def both():
        await first
        await settle(2)
        return await second

    session = fakes.offline_session(faults, [ToolCall("both")])
    await session.start(Plain(faults, "a", tools=[tool("both", both)]))
    await say(session, "go on")
    faults.delay("toolset.close", 2)
    first.complete(None)
    await reached(faults, "toolset.close")
    await say(session, "thanks", 10)
    assert session.current_agent is second
    second.complete(None)
    await settle()
    await session.aclose()


@streams
async def test_words_before_an_agent_starts_do_not_stop_its_opening_task(faults, own_stt):
    session = fakes.offline_session(faults)
    task = Errand(faults, "task")
    await start_slowly(faults, session, own_stt, lambda: task)
    await say(session, "hello?", 10)
    assert session.current_agent is task
    await assert_answers(session)
    task.complete(None)
    await settle()
    await session.aclose()


@pytest.mark.skipif(not before("1.8.3"), reason="stock follows neither")
@pytest.mark.parametrize("kind", [Pipeline, Realtime])
async def test_the_last_of_two_handoffs_is_followed_where_stock_follows_it(faults, kind):
    results = {"sales": Clerk(faults, "sales"), "other": None, "billing": Clerk(faults, "billing")}
    tools = [returning(name, results[name], after=n) for n, name in enumerate(results)]
    session = fakes.offline_session(faults, llm=kind(faults, [map(ToolCall, results)]))
    await session.start(Clerk(faults, "a", tools=tools))
    session.generate_reply()
    await settle(10)
    assert session.current_agent.name == "billing"
    await session.aclose()


@pytest.mark.parametrize("kind", [Pipeline, Realtime])
async def test_an_agent_that_is_leaving_is_not_asked_for_another_reply(faults, kind):
    replies = [[ToolCall("go")], [ToolCall("go")], ["From the old agent."]]
    session = fakes.offline_session(faults, llm=kind(faults, replies))
    await session.start(Plain(faults, "a", tools=[returning("go", (Plain(faults, "b"), "moved"))]))
    result = await session.run(user_input="billing")
    result.expect.next_event().is_function_call(name="go")
    result.expect.next_event().is_function_call_output()
    result.expect.next_event().is_agent_handoff()
    result.expect.no_more_events()
    assert faults.visits("model.reply") == 2
    await session.aclose()


@pytest.mark.skipif(not before("1.7.0"), reason="stock calls it an error, and replies")
async def test_a_tool_that_returns_its_own_speech_gets_no_second_reply(faults):
    async def confirm():
        return session.say("Done.")

    session = fakes.offline_session(faults, [ToolCall("confirm")])
    await session.start(Plain(faults, "a", tools=[tool("confirm", confirm)]))
    await say(session, "go on")
    assert said(session.history) == ["go on", "Done."]
    await session.aclose()


class Calling(Agent):
    """Its model makes the given calls, one in each reply, whatever `tool_choice` says."""

    def __init__(self, *calls):
        super().__init__(instructions="", tools=[tool("lookup")])
        self.calls = list(calls)

    async def llm_node(self, chat_ctx, tools, model_settings):
        if self.calls:
            call_id, arguments = self.calls.pop(0)
            call = llm.FunctionToolCall(name="lookup", arguments=arguments, call_id=call_id)
            yield llm.ChatChunk(id=call_id, delta=llm.ChoiceDelta(tool_calls=[call]))


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"', "[1]", "<|tool|>"])
async def test_a_refused_call_with_broken_arguments_does_not_spoil_the_context(faults, arguments):
    session = fakes.offline_session(faults)
    await session.start(agent := Calling(("one", arguments)))
    await session.generate_reply(user_input="hi", tool_choice="none")
    messages, _ = agent.chat_ctx.to_provider_format("anthropic")
    parts = [part for message in messages for part in message["content"]]
    assert all(isinstance(part.get("input", {}), dict) for part in parts)
    await session.aclose()


async def test_a_refused_call_that_repeats_an_id_is_not_answered_twice(faults):
    session = fakes.offline_session(faults, max_tool_steps=0)
    await session.start(agent := Calling(("one", "{}"), ("one", "{}")))
    await session.generate_reply(user_input="hi")
    assert (agent.calls, [output.output for output in outputs(agent.chat_ctx)]) == ([], ["done"])
    await session.aclose()
