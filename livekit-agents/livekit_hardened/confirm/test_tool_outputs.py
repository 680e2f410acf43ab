"""A tool call that is dropped gets an output."""

import asyncio

import pytest
from livekit.agents import Agent, function_tool, llm
from livekit.plugins import faults as fakes


@pytest.mark.regression
async def test_the_model_is_told_of_two_handoffs_and_replies(faults):
    class Undecided(Agent):
        @function_tool
        async def transfer(self):
            """Transfer the caller."""
            return Agent(instructions="")

        async def llm_node(self, chat_ctx, tools, model_settings):
            if told := [i for i in chat_ctx.items if i.type == "function_call_output"]:
                yield f"{sum(output.is_error for output in told)} errors."
                return
            calls = [llm.FunctionToolCall(name="transfer", arguments="{}", call_id=n) for n in "ab"]
            yield llm.ChatChunk(id="both", delta=llm.ChoiceDelta(tool_calls=calls))

    session = fakes.offline_session(faults)
    await session.start(agent := Undecided(instructions=""))
    session.input.audio.say("sales or billing")
    await asyncio.sleep(5)

    assert [m.text_content for m in session.history.messages()] == ["sales or billing", "2 errors."]
    assert session.current_agent is agent
    await session.aclose()


@pytest.mark.regression
async def test_a_realtime_call_under_tool_choice_none_gets_an_error_output(faults):
    @function_tool
    async def charge():
        """Charge the card."""
        await faults.at("charge")

    model = fakes.RealtimeModel(faults, [fakes.ToolCall("charge"), "Sorry."])
    session = fakes.offline_session(faults, llm=model)
    await session.start(Agent(instructions="", tools=[charge]))
    await session.generate_reply(tool_choice="none")

    sent = [i for i in model.sessions[0].chat_ctx.items if i.type == "function_call_output"]
    assert [(output.name, output.is_error) for output in sent] == [("charge", True)]
    assert [message.text_content for message in session.history.messages()] == ["Sorry."]
    assert faults.visits("charge") == 0
    await session.aclose()
