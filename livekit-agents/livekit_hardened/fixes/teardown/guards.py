"""Wraps the waits in upstream's close, so that it moves on from one that hangs or raises.

Outside a close, each guard only calls the original.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from livekit.agents import AgentTask
from livekit.agents.utils import aio
from livekit.agents.voice import agent_activity, agent_session, audio_recognition, tool_executor
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition

from ...aio.deadline import Share
from ...aio.waiting import wait_until
from ...patching import Original, Patch, upstream_is_at_least
from ...runtime import budgets
from ...session.call import Call, claim_of, current_claim
from ...session.state import call_of
from ...session.tasks import Role, note_cancelled, served_task
from . import activities, tool_results
from .releases import Watched, releasing
from .resources import note_toolsets_in_use, watch_activity, watch_devices, watch_session
from .steps import closing_here, note_close_span, upstream_step


class Overtaken(asyncio.CancelledError):
    """Ends a handoff or a start that has resumed after the close did its work for it."""


def _closing_around() -> Call | None:
    """The call that owns the running task, if it is closing."""
    claim = current_claim()
    return claim.call if claim and claim.call.closer else None


def _note_activity(self: AgentActivity, *_: Any, **__: Any) -> None:
    if call := call_of(self._session):
        call.note_activity(self)


def _note_set_up(self: AgentActivity, *_: Any, **__: Any) -> None:
    if call := call_of(self._session):
        note_toolsets_in_use(call, self)


async def _drain(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> Any:
    if (call := closing_here(self._session)) is None:
        if call := call_of(self._session):
            watch_activity(call, self)  # before a handoff takes its connections away
        was_open = not self._closed
        result = await original(self, *args, **kwargs)
        if was_open and self._closed and call and call.forced:
            raise Overtaken
        return result

    note_close_span(call)
    drained = False
    name = type(self.agent).__name__
    with upstream_step(call, f"drain {name}", None):  # what on_exit closes is its own business
        if not self._started:
            async with self._lock:  # held while it starts
                pass
        # As on stock, no on_exit runs after a start that failed, or for an agent left paused.
        call.note_if_started()
        left_paused = call.close_event_sent and self.scheduling_paused
        if call.started and self._started and not self._closed and not left_paused:
            await original(self, *args, **kwargs)
            drained = True
    if not drained:
        with upstream_step(call, f"stop {name}", None):
            async with self._lock:
                await self._pause_scheduling_task()
    if call.forced:
        activities.end_speech(self)
    with call.guard("listing the session's devices"):
        watch_devices(call)  # on_exit may have changed them, and upstream detaches them next
    return None


async def _aclose(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> Any:
    if (call := closing_here(self._session)) is None:
        return await _recording_releases(original, self, *args, **kwargs)
    watch_activity(call, self)
    with upstream_step(call, f"close {type(self.agent).__name__}", self, 0.7):
        await original(self, *args, **kwargs)
    await activities.await_realtime_closes(call)
    watch_session(call)
    return None


async def _recording_releases(
    original: Original, self: AgentActivity, *args: Any, **kwargs: Any
) -> Any:
    """A handoff releases resources too. If it never finishes, the close must know which."""
    if (call := call_of(self._session)) is None:
        return await original(self, *args, **kwargs)
    watch_activity(call, self)
    with releasing(call, self):
        result = await original(self, *args, **kwargs)
    if call.closer is None:
        for resource in call.part(Watched).held_by(self):
            resource.stop_watching()
    return result


async def _wait_for_inactive(
    original: Original, self: AgentTask[Any], *args: Any, **kwargs: Any
) -> Any:
    if (call := _closing_around()) is None:
        return await original(self, *args, **kwargs)
    with Share(call.deadline, 0.3):
        return await original(self, *args, **kwargs)
    if self._activity is not None:
        await activities.finish(call, self._activity)
    return None


async def _bounded(original: Original, *args: Any, **kwargs: Any) -> Any:
    if (call := _closing_around()) is None:
        return await original(*args, **kwargs)
    with Share(call.deadline):
        return await original(*args, **kwargs)
    return None


def _note_tools(*_: Any, **__: Any) -> None:
    if call := _closing_around():  # upstream is about to cancel the cancellable ones
        tool_results.note_running_tools(call)


def _commit_user_turn(
    original: Original, self: AudioRecognition, *args: Any, transcript_timeout: float, **kwargs: Any
) -> Any:
    if call := closing_here(self._session):
        # The interim words are saved when this wait ends, so it must end before the close's.
        fits = call.deadline.left() * budgets.TRANSCRIPT_SHARE
        transcript_timeout = min(transcript_timeout, fits)
    return original(self, *args, transcript_timeout=transcript_timeout, **kwargs)


_upstream_cancel_and_wait = aio.cancel_and_wait


@functools.wraps(_upstream_cancel_and_wait)
async def _cancel_and_wait(*futures: Any, **options: Any) -> None:
    # Runs a dozen times a turn, so it does without `Patch.wrap`.
    if not futures:
        return await _upstream_cancel_and_wait(**options)
    claim = current_claim()
    note_cancelled(futures)
    if claim is None or (call := claim.call).closer is None:
        return await _upstream_cancel_and_wait(*futures, **options)
    with Share(call.deadline):
        return await _upstream_cancel_and_wait(*futures, **options)
    if current_claim() is None:  # the close has left this task to the application meanwhile
        await wait_until(futures)
    for task in futures:
        if isinstance(task, asyncio.Task) and not task.done():
            if claim_of(task) is None:  # its creator wanted it ended, and now the close must
                call.tasks.adopt(task, Role.BACKGROUND, serves=served_task())
            if not call.tasks.is_releasing(task):
                call.tasks.cut(task)


async def _close_session(original: Original, self: AgentActivity, *args: Any, **kw: Any) -> Any:
    was_open = self.agent._activity is self
    result = await original(self, *args, **kw)
    if was_open and self.agent._activity is not self:
        raise Overtaken
    return result


async def _resume_scheduling(original: Original, self: AgentActivity, *args: Any, **kw: Any) -> Any:
    if self._closed:  # start() resumed after the close
        raise Overtaken
    return await original(self, *args, **kw)


def plan(patch: Patch) -> None:
    patch.before(AgentActivity, "start", _note_activity)
    patch.before(AgentActivity, "_setup_toolsets", _note_set_up)
    patch.wrap(AgentActivity, "drain", _drain)
    patch.wrap(AgentActivity, "aclose", _aclose)
    patch.wrap(AgentActivity, "pause", _recording_releases)
    patch.wrap(AgentActivity, "_close_session", _close_session)
    patch.wrap(AgentActivity, "_resume_scheduling_task", _resume_scheduling)
    patch.wrap(AgentTask, "_wait_for_inactive", _wait_for_inactive)
    patch.wrap(tool_executor._ToolExecutor, "drain", _bounded)
    patch.before(tool_executor._ToolExecutor, "drain", _note_tools)
    private = "_" if upstream_is_at_least("1.6.5") else ""
    patch.wrap(AudioRecognition, f"{private}aclose", _bounded)
    patch.wrap(AudioRecognition, f"{private}commit_user_turn", _commit_user_turn)
    patch.assign(aio, "cancel_and_wait", _cancel_and_wait)
    for module in (agent_session, agent_activity, audio_recognition, tool_executor):
        imported = hasattr(module, "cancel_and_wait")
        patch.check(not imported, f"{module.__name__} now imports cancel_and_wait by name")
