"""Wraps the waits in upstream's close, so that it moves on from one that hangs or raises.

Outside a close, each guard only calls the original.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from livekit.agents import AgentTask
from livekit.agents.utils import aio
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition
from livekit.agents.voice.tool_executor import _ToolExecutor

from ...cleanup import budgets
from ...patching import Original, Patch
from . import activities
from .call import Call, Role, call_of, claim_of
from .ownership import current_claim
from .releases import releasing
from .resources import enrol_activity, enrol_session


def closing_here(session: object) -> Call | None:
    """The session's call, if the running task is the one that closes it."""
    call = call_of(session)
    return call if call and call.closer and call.closer is asyncio.current_task() else None


def _closing_around() -> Call | None:
    """The call that owns the running task, if it is closing."""
    claim = current_claim()
    return claim.call if claim and claim.call.closer else None


async def _start(original: Original, self: Any, **kwargs: Any) -> None:
    if call := call_of(self._session):
        call.activities = [*filter(activities.unfinished, call.activities), self]
    await original(self, **kwargs)


async def _drain(original: Original, self: Any, **kwargs: Any) -> Any:
    if (call := closing_here(self._session)) is None:
        if call := call_of(self._session):
            enrol_activity(call, self)  # before a handoff takes its connections away
        return await original(self, **kwargs)

    call.note_span()
    drained = False
    # What on_exit itself closes is the application's business.
    with releasing(call, None), call.step(f"drain {type(self.agent).__name__}"):
        if not self._started:
            async with self._lock:  # held while it starts
                pass
        # Otherwise on_exit has run, or is not owed: the agent never entered, or a handoff left it
        # paused, and upstream closes such an agent without one.
        if self._started and not self._closed and not (call.announced and self.scheduling_paused):
            await original(self, **kwargs)
            drained = True
    if not drained:
        with call.step(f"stop {type(self.agent).__name__}"):
            async with self._lock:
                await self._pause_scheduling_task()
    if call.forced:
        activities.end_speech(self)
    enrol_session(call)
    return None


async def _aclose(original: Original, self: Any) -> None:
    if (call := closing_here(self._session)) is None:
        await _recording_releases(original, self)
        return
    enrol_activity(call, self)
    with releasing(call, self), call.step(f"close {type(self.agent).__name__}", 0.7):
        await original(self)
    enrol_session(call)


async def _recording_releases(original: Original, self: Any, **kwargs: Any) -> Any:
    """A handoff releases resources too. If it never finishes, the close must know which."""
    if (call := call_of(self._session)) is None:
        return await original(self, **kwargs)
    enrol_activity(call, self)
    with releasing(call, self):
        result = await original(self, **kwargs)
    if call.closer is None:
        call.holdings.pop(self, None)
    return result


async def _wait_for_inactive(original: Original, self: Any) -> None:
    if (call := _closing_around()) is None:
        await original(self)
        return
    with call.deadline.share(0.3) as share:
        await original(self)
    if share.expired and self._activity is not None:
        await activities.finish(call, self._activity)


async def _bounded(original: Original, self: Any) -> None:
    if (call := _closing_around()) is None:
        await original(self)
        return
    with call.deadline.share():
        await original(self)


def _commit_user_turn(original: Original, self: Any, **kwargs: Any) -> Any:
    if call := closing_here(self._session):
        # The interim words are saved when this wait ends, so it must end before the close's.
        fits = call.deadline.left() * budgets.TRANSCRIPT_SHARE
        kwargs["transcript_timeout"] = min(kwargs["transcript_timeout"], fits)
    return original(self, **kwargs)


_upstream_cancel_and_wait = aio.cancel_and_wait


@functools.wraps(_upstream_cancel_and_wait)
async def _cancel_and_wait(*futures: Any) -> None:
    # Runs a dozen times a turn, so it does without `wrap` and the helpers.
    claim = getattr(asyncio.current_task(), "_hardened_claim", None)
    if claim is None or claim.call.closer is None or not futures:
        return await _upstream_cancel_and_wait(*futures)
    call = claim.call
    with call.deadline.share() as share:
        await _upstream_cancel_and_wait(*futures)
    for task in futures if share.expired else ():
        if isinstance(task, asyncio.Task) and not task.done():
            if claim_of(task) is None:  # its creator wanted it ended, and now the close must
                call.adopt(task, Role.BACKGROUND)
            if not call.is_releasing(task):
                call.blame(task)
                call.cancel(task)


async def _close_session(original: Original, self: Any) -> None:
    was_open = self.agent._activity is self
    await original(self)
    if was_open and self.agent._activity is not self:
        # A stuck handoff has come back to life after the close finished its work for it.
        raise asyncio.CancelledError


async def _resume_scheduling_task(original: Original, self: Any) -> None:
    if self._closed:  # likewise a stuck start
        raise asyncio.CancelledError
    await original(self)


def plan(patch: Patch) -> None:
    activities.require(patch)
    patch.wrap(AgentActivity, "start")(_start)
    patch.wrap(AgentActivity, "drain")(_drain)
    patch.wrap(AgentActivity, "aclose")(_aclose)
    patch.wrap(AgentActivity, "pause")(_recording_releases)
    patch.wrap(AgentActivity, "_close_session")(_close_session)
    patch.wrap(AgentActivity, "_resume_scheduling_task")(_resume_scheduling_task)
    patch.wrap(AgentTask, "_wait_for_inactive")(_wait_for_inactive)
    patch.wrap(_ToolExecutor, "drain")(_bounded)
    prefix = "_" if hasattr(AudioRecognition, "_aclose") else ""  # renamed in 1.6.5
    patch.require(AudioRecognition, "_session", "_final_transcript_received")
    patch.wrap(AudioRecognition, f"{prefix}aclose")(_bounded)
    patch.wrap(AudioRecognition, f"{prefix}commit_user_turn")(_commit_user_turn)
    patch.replace(aio, "cancel_and_wait", _cancel_and_wait)
