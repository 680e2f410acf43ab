"""Programs that work on stock, and that a fix for dropped tool calls could break."""

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall

from call_rig import said, say
from midcall.turns import Clerk, Pipeline, Plain, Realtime, outputs, returning, tool
from support import before, settle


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


async def test_the_arguments_of_a_refused_call_are_not_stored(faults):
    """There is no event in which the application could mask them."""
    session = fakes.offline_session(faults)
    await session.start(agent := Calling(("one", '{"card": "4242 4242"}')))
    await session.generate_reply(user_input="hi", tool_choice="none")
    assert "4242 4242" not in f"{session.history.items} {agent.chat_ctx.items}"
    await session.aclose()


async def test_a_refused_call_that_repeats_an_id_is_not_answered_twice(faults):
    session = fakes.offline_session(faults, max_tool_steps=0)
    await session.start(agent := Calling(("one", "{}"), ("one", "{}")))
    await session.generate_reply(user_input="hi")
    assert (agent.calls, [output.output for output in outputs(agent.chat_ctx)]) == ([], ["done"])
    await session.aclose()
