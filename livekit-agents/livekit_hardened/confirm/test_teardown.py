"""The end of a session, at the default time limits."""

import pytest
from livekit.agents import Agent, APIConnectionError, CloseReason, function_tool
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import faults as fakes
from livekit.plugins.faults import ToolCall, offline_session

from livekit_hardened.confirm.support import events, other_tasks, reached, settle

# A stuck provider costs `drain` and `close`. Tools and hooks may be only slow, and get more.
PROVIDER_COSTS, WORK_COSTS = 25.5, 125.5


class Clerk(Agent):
    def __init__(self, faults):
        super().__init__(instructions="", tools=[fakes.Toolset(faults, name="crm")])
        self.faults = faults

    async def on_exit(self):
        await self.faults.at("on_exit")

    @function_tool
    async def charge(self):
        """Charge the card."""
        await self.faults.at("charge")
        return "Paid."


async def hang_up_during_the_charge(faults):
    session = offline_session(faults, [ToolCall("charge")])
    closes = events(session, "close")
    await session.start(Clerk(faults))
    session.generate_reply(user_input="Pay.")
    await reached(faults, "charge")
    await settle(0.01)
    session.shutdown()
    await settle(WORK_COSTS)
    assert len(closes) == 1, f"the session has not closed after {WORK_COSTS} s"
    assert faults.visits("on_exit") == 1
    assert (faults.still_open, other_tasks()) == ([], set())
    return [item for item in session.history.items if item.type == "function_call_output"]


@pytest.mark.regression
async def test_a_tool_that_never_returns_does_not_keep_the_session_open(faults):
    faults.hang("charge")
    [result] = await hang_up_during_the_charge(faults)
    assert result.is_error
    assert "outcome is unknown" in result.output


@pytest.mark.regression
async def test_a_provider_that_is_stuck_does_not_keep_the_session_open(faults):
    session = offline_session(faults)
    closes = events(session, "close")
    await session.start(Clerk(faults))
    await settle()
    faults.hang("stt.close")
    session.shutdown()
    await reached(faults, "stt.close")
    await settle(PROVIDER_COSTS)
    assert (len(closes), faults.still_open) == (1, ["stt"])


async def test_a_slow_payment_is_not_cut_short(faults):
    faults.delay("charge", 80)
    [result] = await hang_up_during_the_charge(faults)
    assert (result.output, result.is_error) == ("Paid.", False)


@pytest.mark.regression
async def test_a_fatal_error_closes_the_session_although_on_exit_hangs(faults):
    faults.hang("on_exit")
    faults.fail("llm.request", APIConnectionError(retryable=False))
    limits = SessionConnectOptions(max_unrecoverable_errors=0)
    session = offline_session(faults, conn_options=limits)
    closes = events(session, "close")
    await session.start(Clerk(faults))
    session.generate_reply(user_input="hello")
    await reached(faults, "on_exit")
    await settle(WORK_COSTS)
    assert [(c.reason, c.error.type) for c in closes] == [(CloseReason.ERROR, "llm_error")]
    assert faults.still_open == []


@pytest.mark.regression
async def test_a_restarted_session_shuts_down_again(faults):
    session = offline_session(faults)
    closes = events(session, "close")
    for count in (1, 2, 3):
        await session.start(Clerk(faults))
        session.shutdown()
        await settle(5)
        assert len(closes) == count
