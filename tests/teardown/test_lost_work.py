"""What stock's close does not wait for, ours neither waits for nor wakes."""

import asyncio

import pytest
from livekit.agents import Agent, AgentSession, AgentTask, function_tool
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened import close_report
from support import ends_within, events, our_logs, settle


class Verify(AgentTask):
    def __init__(self, completes):
        super().__init__(instructions="")
        self.completes = completes

    async def on_enter(self):
        self.session.generate_reply(user_input="I want a person.")

    @function_tool
    async def escalate(self):
        """Hand over to a person."""
        self.session.update_agent(Agent(instructions="A person."))
        if self.completes:
            self.complete(False)


class Teller(Agent):
    def __init__(self, faults, completes):
        super().__init__(instructions="", tools=[fakes.Toolset(faults, name="bank")])
        self.faults, self.completes = faults, completes

    @function_tool
    async def transfer(self):
        """Move money."""
        try:
            await Verify(self.completes)
        finally:
            await self.faults.at("woken")


async def escalated(faults, completes):
    session = offline_session(faults, [ToolCall("transfer"), ToolCall("escalate")])
    await session.start(Teller(faults, completes))
    session.generate_reply(user_input="Pay.")
    await settle(10)
    assert session.current_agent.instructions == "A person."
    return session


@pytest.mark.parametrize("completes", [False, True])
async def test_a_tool_whose_task_was_replaced(faults, caplog, completes):
    session = await escalated(faults, completes)
    closes, woken = events(session, "close"), faults.visits("woken")
    caplog.clear()
    await ends_within(3, session.aclose())
    await settle(200)
    assert (len(closes), faults.visits("woken"), our_logs(caplog)) == (1, woken, [])
    assert faults.visits("bank.close") == 0
    assert (report := close_report(session)) is None or report.complete


async def test_its_job_ends_promptly():
    async def entrypoint(ctx):
        await AgentSession(stt="a/b", llm="a/b", tts="a/b").start(
            Teller(fakes.Faults(), completes=True), room=ctx.room
        )

    async with fakes.Call(entrypoint, allow=["lost", "leaked"]) as call:
        call.script(ToolCall("transfer"), ToolCall("escalate"))
        call.session.generate_reply(user_input="Pay.")
        await asyncio.sleep(10)
        assert call.session.current_agent.instructions == "A person."
        await ends_within(10, call.hang_up())


async def test_a_model_of_the_applications_own_that_is_rolling_back(faults):
    class Graph(fakes.LLM):
        """It might have been taking a payment."""

    async def pay():
        try:
            await asyncio.Event().wait()
        finally:
            rolled_back.append(await asyncio.sleep(40, True))

    session, rolled_back = offline_session(faults, llm=Graph(faults)), []
    faults.call("llm.request", pay)
    await session.start(Agent(instructions=""))
    session.generate_reply(user_input="Pay.")
    await settle()
    await ends_within(10, session.aclose())
    await settle(40)
    assert rolled_back == [True]
