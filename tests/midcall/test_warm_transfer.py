"""However a warm transfer ends. The tests that are no `regression` hold on stock too."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from livekit import rtc
from livekit.agents import Agent, ToolError
from livekit.agents.beta.workflows import WarmTransferTask
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.supervisor import Transfer
from support import events, python, reached, settle

regression = pytest.mark.regression
ROOM = "call-human-agent"


def is_on_hold(transfer):
    session = transfer.session
    return not (session.input.audio_enabled and session.output.audio_enabled)


def hang_up_supervisor(transfer):
    transfer.rooms[-1].emit("disconnected", rtc.DisconnectReason.ROOM_DELETED)


async def end(transfer):
    await transfer.session.aclose()
    await transfer.supervisor.aclose()


@regression
@pytest.mark.parametrize("ring", [0, 60], ids=["briefing", "ringing"])
@pytest.mark.parametrize("how", ["hang-up", "drain", "cancel", "update_agent"])
async def test_a_transfer_that_is_ended_from_outside(faults, monkeypatch, ring, how):
    faults.delay("ring", ring)
    transfer = await Transfer(faults, monkeypatch).start()
    await reached(faults, "ring")
    session, closes = transfer.session, events(transfer.supervisor, "close")
    {
        "hang-up": lambda: session.shutdown(drain=False),
        "drain": session.shutdown,
        "cancel": transfer.task.cancel,
        "update_agent": lambda: session.update_agent(Agent(instructions="")),
    }[how]()
    await settle(0.5)
    assert transfer.deleted == [ROOM]
    assert [type(outcome) for outcome in transfer.outcomes] == [ToolError]
    assert not is_on_hold(transfer)
    await settle(5)
    assert (len(closes), transfer.deleted) == (1, [ROOM])
    await end(transfer)


@regression
@pytest.mark.parametrize("hangs_up_after", [1, 5], ids=["during the move", "after it"])
async def test_the_move_fails_and_the_supervisor_hangs_up(faults, monkeypatch, hangs_up_after):
    async def fail_slowly():
        await settle(2)
        raise ConnectionError

    transfer = await Transfer(faults, monkeypatch).start()
    faults.call("move", fail_slowly)
    asyncio.get_running_loop().call_later(hangs_up_after, hang_up_supervisor, transfer)
    with pytest.raises(ConnectionError):
        await transfer.task.connect_to_caller()
    await settle(5)
    assert [type(outcome) for outcome in transfer.outcomes] == [ToolError]
    assert transfer.session.current_agent is transfer.desk
    assert not is_on_hold(transfer)
    await end(transfer)


@regression
async def test_the_next_supervisor_is_not_cut_off_by_the_last_ones_clean_up(faults, monkeypatch):
    faults.fail("ring", times=1)
    faults.delay("delete", 1)
    transfer = await Transfer(faults, monkeypatch).start(attempts=2)
    await settle(30)
    assert (faults.visits("ring"), transfer.deleted, len(transfer.outcomes)) == (2, [ROOM], 1)
    hang_up_supervisor(transfer)
    await end(transfer)


@pytest.mark.parametrize("failed_moves", [0, 1])
async def test_a_slow_transfer_succeeds(faults, monkeypatch, failed_moves):
    faults.delay("ring", 50)
    transfer = await Transfer(faults, monkeypatch).start()
    await settle(100)
    assert is_on_hold(transfer)
    for _ in range(failed_moves):
        faults.fail("move", ConnectionError(), times=1)
        with pytest.raises(ConnectionError):
            await transfer.task.connect_to_caller()

    async def move():
        hang_up_supervisor(transfer)  # their room closes as they leave it
        await settle(2)

    faults.call("move", move)
    await transfer.task.connect_to_caller()
    await settle(5)
    assert [outcome.human_agent_identity for outcome in transfer.outcomes] == ["human-agent-sip"]
    await end(transfer)


async def test_a_unit_test_whose_supervisor_has_no_room(faults, monkeypatch):
    supervisor, merge = fakes.offline_session(fakes.Faults()), AsyncMock()
    monkeypatch.setattr(WarmTransferTask, "_dial_human_agent", AsyncMock(return_value=supervisor))
    monkeypatch.setattr(WarmTransferTask, "_merge_calls", merge)
    transfer = await Transfer(faults, monkeypatch).start()
    await transfer.task.connect_to_caller()
    await settle()
    assert (merge.await_count, transfer.outcomes[0].human_agent_identity) == (1, "human-agent-sip")
    await transfer.session.aclose()


def test_upstreams_workflows_are_not_imported_for_it():
    result = python("-c", "import sys, livekit.agents; print('livekit.agents.beta' in sys.modules)")
    assert result.stdout.strip() == "False"
