"""Lets a late tool or hook go on using its agent and session, although they have closed.

On stock the close would still be waiting for it, so none of these would raise.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

from livekit.agents import Agent, AgentSession, RunContext, llm, stt, tts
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
    undo = contextlib.ExitStack()
    until.add_done_callback(lambda _: undo.close())
    for activity in call.activities:
        _closed_activity.set(activity.agent, activity)
        undo.callback(_forget, activity)
        count = functools.partial(_count_usage, activity)
        for provider in (activity.llm, activity.stt, activity.tts):
            if isinstance(provider, (llm.LLM, stt.STT, tts.TTS)):
                provider.on("metrics_collected", count)
                undo.callback(provider.off, "metrics_collected", count)
    if room := call.session._room_io:
        _closed_room.set(call.session, room)
        undo.callback(_closed_room.clear, call.session)


def _forget(activity: AgentActivity) -> None:
    if _closed_activity.get(activity.agent) is activity:
        _closed_activity.clear(activity.agent)


def _count_usage(activity: AgentActivity, metrics: Any) -> None:
    """Upstream stopped listening when it closed the activity."""
    if activity._closed and _AgentActivityContextVar.get(None) is activity:
        activity._on_metrics_collected(metrics)


def _late_activity() -> AgentActivity | None:
    """Set if late work is asking, itself or through a task or thread."""
    own = _AgentActivityContextVar.get(None)
    return own if own is not None and _closed_activity.get(own.agent) is own else None


def _late_and_closed(session: AgentSession[Any]) -> bool:
    if (own := _late_activity()) is None or own._session is not session:
        return False
    return session._activity is None or (session._closing and session._activity.scheduling_paused)


def _activity(original: Original, self: Agent, *args: Any, **kwargs: Any) -> Any:
    closed = _closed_activity.get(self)
    # The agent may be in another session by now.
    if closed and (self._activity is None or _late_activity() is closed):
        return closed
    return original(self, *args, **kwargs)


def _disallow_interruptions(
    original: Original, self: RunContext[Any], *args: Any, **kwargs: Any
) -> Any:
    """It would raise, since the close has interrupted the speech."""
    if self.speech_handle.interrupted and _late_activity():
        return None
    return original(self, *args, **kwargs)


def _speak(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    if not _late_and_closed(self):
        return original(self, *args, **kwargs)
    unheard = SpeechHandle.create().interrupt(force=True)
    unheard._mark_done()
    return unheard


def _act_on_turn(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    if not _late_and_closed(self):
        return original(self, *args, **kwargs)
    nothing_said = asyncio.get_running_loop().create_future()
    nothing_said.set_result("")
    return nothing_said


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
    for name in ("interrupt", "clear_user_turn", "commit_user_turn"):
        patch.wrap(AgentSession, name, _act_on_turn)
    patch.wrap(RunContext, "disallow_interruptions", _disallow_interruptions)
    patch.require(AgentActivity, "llm", "stt", "tts")
    patch.calls(AgentActivity, "_on_metrics_collected", ...)
    patch.wrap(AgentSession, "_update_activity", _update_activity)
