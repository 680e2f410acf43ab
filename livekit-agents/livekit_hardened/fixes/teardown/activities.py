"""What the close does to an agent's activity when upstream's own steps have not been enough."""

from __future__ import annotations

import asyncio

from livekit.agents import Agent
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent import _get_activity_task_info
from livekit.agents.voice.agent_activity import AgentActivity, _AgentActivityContextVar

from ...aio import internals
from ...aio.deadline import Share
from ...aio.waiting import Task, wait_until
from ...patching import upstream_is_at_least
from ...session.call import Call, claim_of
from ...session.tasks import Role
from .releases import users_of
from .resources import watch_activity


def agent_of(task: Task) -> Agent | None:
    """Whose tool or hook this waiting task runs."""
    context = internals.context_of(task)
    activity = context.get(_AgentActivityContextVar) if context else None
    return activity.agent if activity else None


def interrupt_speech(activity: AgentActivity) -> list[SpeechHandle]:
    """Unlike `activity.interrupt`, this calls no provider, so it cannot fail."""
    infos = map(_get_activity_task_info, activity._speech_tasks)
    handles = [activity.current_speech, *(info.speech_handle for info in infos if info)]
    return [speech.interrupt(force=True) for speech in handles if speech and not speech.done()]


def end_speech(activity: AgentActivity) -> None:
    """Free whatever awaits this activity's speech, even if the tasks behind it go on."""
    for speech in interrupt_speech(activity):
        speech._mark_done()


def stop_waiting(activity: AgentActivity) -> None:
    """For its speech, for a last transcript, and for whoever holds its lock."""
    interrupt_speech(activity)
    if activity._audio_recognition is not None:
        activity._audio_recognition._final_transcript_received.set()
    internals.break_lock(activity._lock)


async def finish(call: Call, activity: AgentActivity) -> None:
    """Close an activity that upstream's close did not reach, or did not get through."""
    await activity.drain()
    activity._closed = False  # set before the work is done, it would make aclose() return at once
    await activity.aclose()
    if activity.agent._activity is activity:
        for toolset in watch_activity(call, activity):
            if call in users_of(toolset.target):  # else another of its agents has closed it
                toolset.release_if_due()
        activity.agent._activity = None
    activity._closed = True


async def await_realtime_closes(call: Call) -> None:
    """From 1.9.0 a realtime session may finish closing apart, and upstream waits without limit."""
    if not upstream_is_at_least("1.9.0"):
        return
    closing = call.session._rt_closing  # type: ignore[attr-defined, unused-ignore]
    if closing:
        with Share(call.deadline):
            await wait_until(closing)
    for future in list(closing):
        closing.discard(future)
        if isinstance(future, asyncio.Task) and not future.done() and claim_of(future) is None:
            call.tasks.adopt(future, Role.BACKGROUND, "realtime session")
