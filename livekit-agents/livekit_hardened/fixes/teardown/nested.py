"""Keeps upstream's order between an `AgentTask` whose work is late and the agent that awaits it."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from livekit.agents import AgentTask
from livekit.agents.voice.agent_activity import AgentActivity

from ...call.call import Call
from ...call.tasks import Role, Task, current_claim
from ...patching import Original, Patch
from .activities import agent_of
from .steps import contained


def _late_work_of(call: Call, agents: list[Any]) -> list[Task]:
    def belongs(task: Task) -> bool:
        own = agent_of(task)
        return any(own is agent for agent in agents)

    return list(filter(belongs, call.tasks.late(Role.WORK))) if call.forced else []


def exit_after_late_children(call: Call, activity: AgentActivity) -> None:
    """Its `on_exit` may save what theirs has still to produce."""
    agent = activity.agent
    tasks = (other.agent for other in call.activities if isinstance(other.agent, AgentTask))
    earlier = _late_work_of(call, [task for task in tasks if task._old_agent is agent])
    if not earlier or activity._on_exit_task is not None or "on_exit" in vars(agent):
        return

    async def on_exit() -> None:
        del vars(agent)["on_exit"]
        # Cancelled at `finish`, when they are. It then has their time to unwind.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(earlier)
        await agent.on_exit()

    vars(agent)["on_exit"] = on_exit


def _cancel(original: Original, self: AgentTask[Any], *args: Any, **kwargs: Any) -> Any:
    """A draining close lets its tools finish first, and one of them may complete it."""
    claim = current_claim()
    if claim and claim.call.closer is asyncio.current_task() and not self.done():
        with contained(claim.call, "ending a nested task"):
            if late := _late_work_of(claim.call, [self]):
                ended = asyncio.gather(*map(asyncio.shield, late), return_exceptions=True)
                ended.add_done_callback(lambda _: self.done() or original(self, *args, **kwargs))
                return None
    return original(self, *args, **kwargs)


def plan(patch: Patch) -> None:
    patch.require(AgentTask, "_old_agent")
    patch.require(AgentActivity, "_on_exit_task")
    patch.uses(AgentActivity, "drain", "on_exit")
    patch.wrap(AgentTask, "cancel", _cancel)
