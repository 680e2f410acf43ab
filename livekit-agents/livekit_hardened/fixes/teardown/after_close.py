"""Lets a late tool or hook go on using its agent and session, although they have closed.

On stock the close would still be waiting for it, so none of these would raise.
"""

from __future__ import annotations

import asyncio
from typing import Any

from livekit.agents import Agent, AgentSession
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity, _AgentActivityContextVar
from livekit.agents.voice.room_io import RoomIO

from ...call.call import Call
from ...call.tasks import Task, current_claim
from ...patching import Original, Patch, Slot

_closed_activity = Slot[AgentActivity]("closed_activity")  # on its agent
_closed_room = Slot[RoomIO]("closed_room")  # on the session


class Overtaken(asyncio.CancelledError):
    """Ends a handoff or a start that has resumed after the close did its work for it."""


def keep_usable(call: Call, until: Task) -> None:
    agents = {activity.agent: activity for activity in call.activities}
    for agent, activity in agents.items():
        _closed_activity.set(agent, activity)
    if room := call.session._room_io:
        _closed_room.set(call.session, room)

    def forget(_: Task) -> None:
        for agent, activity in agents.items():
            if _closed_activity.get(agent) is activity:
                _closed_activity.clear(agent)
        if _closed_room.get(call.session) is room:
            _closed_room.clear(call.session)

    until.add_done_callback(forget)


def _late_and_closed(session: AgentSession[Any]) -> bool:
    """Whether late work is asking, itself or through a task or thread, and nobody can hear it."""
    own = _AgentActivityContextVar.get(None)
    if own is None or own._session is not session or _closed_activity.get(own.agent) is not own:
        return False
    return session._activity is None or (session._closing and session._activity.scheduling_paused)


def _activity(original: Original, self: Agent, *args: Any, **kwargs: Any) -> Any:
    if self._activity is None and (closed := _closed_activity.get(self)):
        return closed
    return original(self, *args, **kwargs)


def _speak(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    if not _late_and_closed(self):
        return original(self, *args, **kwargs)
    unheard = SpeechHandle.create().interrupt(force=True)
    unheard._mark_done()
    return unheard


def _interrupt(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    return asyncio.gather() if _late_and_closed(self) else original(self, *args, **kwargs)


async def _update_activity(
    original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any
) -> Any:
    """A tool that awaits an `AgentTask` runs the handoffs to and from it in its own task."""
    claim, task = current_claim(), asyncio.current_task()
    if claim is None or task is None or claim.call.session is not self:
        return await original(self, *args, **kwargs)
    if claim.call.close_event_sent and claim.call.tasks.is_late(task):
        return None
    try:
        return await original(self, *args, **kwargs)
    except Overtaken:
        if not claim.call.tasks.is_late(task):
            raise
        return None


def plan(patch: Patch) -> None:
    room_io = vars(AgentSession)["room_io"]

    def get_room_io(self: AgentSession[Any]) -> Any:
        return (self._room_io is None and _closed_room.get(self)) or room_io.fget(self)

    patch.assign(AgentSession, "room_io", room_io.getter(get_room_io))
    patch.uses(Agent, "_get_activity_or_raise", "_activity")
    patch.wrap(Agent, "_get_activity_or_raise", _activity)
    patch.calls(SpeechHandle, "_mark_done")
    patch.require(SpeechHandle, "create")
    patch.wrap(AgentSession, "say", _speak)
    patch.wrap(AgentSession, "generate_reply", _speak)
    patch.wrap(AgentSession, "interrupt", _interrupt)
    patch.wrap(AgentSession, "_update_activity", _update_activity)
