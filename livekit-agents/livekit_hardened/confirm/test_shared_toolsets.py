"""A toolset that an `AgentTask` shares with its parent outlives the task."""

import asyncio

import pytest
from livekit.agents import Agent, AgentTask
from livekit.plugins import faults as fakes


@pytest.mark.regression
async def test_a_finished_task_leaves_its_parents_toolset_open(faults):
    shared, back = fakes.Toolset(faults), asyncio.Event()

    class Task(AgentTask):
        async def on_enter(self):
            self.complete(None)

    class Parent(Agent):
        async def on_enter(self):
            await Task(instructions="", tools=[shared])
            back.set()

    session = fakes.offline_session(faults)
    await session.start(Parent(instructions="", tools=[shared]))
    await back.wait()

    assert "toolset" in faults.still_open
    await session.aclose()
    assert (faults.visits("toolset.setup"), faults.visits("toolset.close")) == (1, 1)
