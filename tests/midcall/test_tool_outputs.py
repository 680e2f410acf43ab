"""Tool calls that upstream drops, with a pipeline and with a realtime model."""

import itertools

import pytest
from livekit.agents import StopResponse, llm
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall

from call_rig import said
from midcall.turns import Clerk, Pipeline, Realtime, assert_answers, outputs, returning, tool
from support import before, ends_within, events, our_logs, reached, settle

both = pytest.mark.parametrize("kind", [Pipeline, Realtime])


async def call(faults, kind, replies, tools):
    session = fakes.offline_session(faults, llm=kind(faults, replies))
    await session.start(Clerk(faults, "a", tools=tools))
    return session


async def reply(session, **options):
    await ends_within(60, session.generate_reply(user_input="hi", **options).wait_for_playout())
    await settle()


def transfers(faults):
    return [
        returning("sales", Clerk(faults, "sales")),
        returning("billing", (Clerk(faults, "billing"), "ticket 7")),
    ]


@pytest.mark.regression
@both
async def test_a_model_that_replies_to_its_other_tools_is_told_of_two_handoffs(faults, kind):
    replies = [[ToolCall("sales"), ToolCall("billing"), ToolCall("other")], [ToolCall("sales")]]
    tools = [*transfers(faults), returning("other", "fine", after=1)]
    session = await call(faults, kind, replies, tools)
    executed = events(session, "function_tools_executed")
    await reply(session)

    first = {output.name: output for output in executed[0].function_call_outputs}
    assert [name for name in sorted(first) if first[name].is_error] == ["billing", "sales"]
    assert "ticket 7" in first["billing"].output
    assert session.current_agent.name == "sales"
    await session.aclose()


@pytest.mark.regression
@both
async def test_no_tool_runs_again_in_a_reply_that_stock_would_not_ask_for(faults, kind):
    async def transfer():
        await faults.at("ticket")
        return Clerk(faults, "next")

    replies = itertools.repeat([ToolCall("sales"), ToolCall("billing")])
    session = await call(faults, kind, replies, [tool(n, transfer) for n in ("sales", "billing")])
    await reply(session)
    assert (faults.visits("model.reply"), faults.visits("ticket")) == (3, 2)
    await session.aclose()


@both
@pytest.mark.skipif(not before("1.7.0"), reason="stock asks for the reply itself")
async def test_nor_does_one_whose_result_could_not_be_used(faults, kind):
    async def charge():
        await faults.at("charge")
        return object()

    session = await call(faults, kind, [[ToolCall("charge")]] * 2, [tool("charge", charge)])
    await reply(session)
    assert faults.visits("charge") == 1
    await session.aclose()


@both
@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_call_that_never_ran_is_in_no_event_and_no_speech(faults, kind, interrupted):
    session = await call(faults, kind, [["word " * 50, ToolCall("charge")]], [tool("charge")])
    executed = events(session, "function_tools_executed")
    speech = session.generate_reply(tool_choice="none")
    await settle()
    await (session.interrupt() if interrupted else speech)
    await session.aclose()
    assert (executed, [item.type for item in speech.chat_items]) == ([], ["message"])


@pytest.mark.regression
@both
async def test_asking_twice_for_the_same_agent_is_one_handoff(faults, kind):
    session = await call(faults, kind, [[ToolCall("sales")] * 2], transfers(faults))
    await reply(session)
    assert faults.visits("sales.on_enter") == 1
    await session.aclose()


@pytest.mark.regression(until="1.8.3")
@both
async def test_a_handoff_survives_a_tool_that_finishes_after_it(faults, kind):
    tools = [*transfers(faults), returning("other", None, after=1)]
    session = await call(faults, kind, [[ToolCall("sales"), ToolCall("other")]], tools)
    await reply(session)
    assert session.current_agent.name == "sales"
    await session.aclose()


@pytest.mark.regression
@both
async def test_a_model_that_ignores_tool_choice_none_is_asked_only_once_more(faults, kind):
    charge = tool("charge", lambda: faults.at("charge"))
    session = await call(faults, kind, [[ToolCall("charge")]] * 2, [charge])
    await reply(session, tool_choice="none")

    assert [output.is_error for output in outputs(session.history)] == [True, True]
    assert sum(item.type == "function_call" for item in session.history.items) == 2
    assert (faults.visits("model.reply"), faults.visits("charge")) == (2, 0)
    assert session.agent_state == "listening"
    await assert_answers(session)
    assert len(outputs(session.llm.context)) == 2
    await session.aclose()


@pytest.mark.regression
@both
async def test_a_model_that_spoke_as_well_does_not_speak_again(faults, kind):
    session = await call(faults, kind, [["Goodbye.", ToolCall("charge")]], [tool("charge")])
    await reply(session, tool_choice="none")
    assert [output.is_error for output in outputs(session.history)] == [True]
    assert said(session.history, "assistant") == ["Goodbye."]
    assert session.agent_state == "listening"
    await session.aclose()


@pytest.mark.regression
async def test_a_refused_call_in_an_interrupted_reply_gets_one_output(faults):
    session = await call(faults, Realtime, [["word " * 50, ToolCall("charge")]], [tool("charge")])
    session.generate_reply(tool_choice="none")
    await settle()
    await ends_within(1, session.interrupt())
    await settle()
    assert [output.is_error for output in outputs(session.llm.context)] == [True]
    assert faults.visits("model.reply") == 1
    await session.aclose()


@pytest.mark.regression(until="1.7.0")
@both
@pytest.mark.parametrize("two_agents", [False, True])
async def test_a_result_that_cannot_be_used_is_an_error(faults, kind, two_agents):
    result = [Clerk(faults, "b"), Clerk(faults, "c")] if two_agents else object()
    session = await call(faults, kind, [[ToolCall("odd")]], [returning("odd", result)])
    await reply(session)
    assert [output.is_error for output in outputs(session.llm.context)] == [True]
    assert said(session.history, "assistant") == ["All right then."]
    await session.aclose()


@both
async def test_a_tool_that_wants_no_reply_still_gets_none(faults, kind):
    faults.fail("stop", StopResponse())
    tools = [tool("stop", lambda: faults.at("stop")), returning("quiet", None)]
    session = await call(faults, kind, [[ToolCall("stop"), ToolCall("quiet")]], tools)
    await reply(session)
    assert (faults.visits("stop"), faults.visits("model.reply")) == (1, 1)
    assert not any(output.is_error for output in outputs(session.history))
    await session.aclose()


@pytest.mark.regression(until="1.7.0")
async def test_a_realtime_model_gets_the_results_of_a_reply_that_was_interrupted(faults):
    replies = [["word " * 50, ToolCall("charge"), ToolCall("sales")]]
    session = await call(faults, Realtime, replies, [tool("charge"), *transfers(faults)])
    session.generate_reply()
    await settle()
    await session.interrupt()
    await settle()
    sent = {output.name: output for output in outputs(session.llm.context)}
    assert {name: sent[name].is_error for name in sent} == {"charge": False, "sales": True}
    assert (faults.visits("model.reply"), session.current_agent.name) == (1, "a")
    await session.aclose()


@pytest.mark.regression
@pytest.mark.skipif(before("1.7.1"), reason="a reply's calls are not read while it waits")
async def test_a_realtime_call_that_is_interrupted_before_it_runs_gets_an_output(faults):
    charge = tool("charge", lambda: faults.at("charge"))
    session = await call(faults, Realtime, [[ToolCall("charge")]], [charge])
    model = await interrupt_a_waiting_reply(faults, session)
    assert [output.is_error for output in outputs(model.chat_ctx)] == [True]
    assert (faults.visits("charge"), faults.visits("model.reply")) == (0, 1)
    await session.aclose()


@pytest.mark.regression
@pytest.mark.skipif(before("1.7.1"), reason="a reply's calls are not read while it waits")
async def test_a_providers_error_text_is_only_in_the_log_records_exception(faults, caplog):
    async def refuse(chat_ctx):
        raise error

    error = llm.RealtimeError("cannot add: my card is 4242")
    session = await call(faults, Realtime, [[ToolCall("charge")]], [tool("charge")])
    model = await interrupt_a_waiting_reply(faults, session, update_chat_ctx=refuse)
    logged = [(record.getMessage(), record.exc_info) for record in our_logs(caplog)]
    assert [("4242" in text, info and info[1]) for text, info in logged] == [(False, error)]
    assert outputs(model.chat_ctx) == []
    await session.aclose()


async def interrupt_a_waiting_reply(faults, session, **methods):
    """One that the provider began by itself, and that waits behind other speech."""
    session.say("hold on", audio=held(faults))
    model = session.llm.sessions[0]
    vars(model).update(methods)
    generation = await model.generate_reply()
    generation.user_initiated = False
    model.emit("generation_created", generation)
    await reached(faults, "held")
    await settle()
    await session.interrupt()
    await settle()
    return model


async def held(faults):
    yield fakes.speech("hold on")
    faults.hang("held")
    await faults.at("held")
