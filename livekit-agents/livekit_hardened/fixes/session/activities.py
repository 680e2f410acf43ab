"""What the close does to an agent's activity when upstream's own steps have not been enough."""

from __future__ import annotations

from typing import Any

from livekit.agents import AgentTask
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent import _get_activity_task_info
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.tool_executor import _RunningTasks

from ...patching import Patch
from .call import Call, Task
from .resources import enrol_activity


def require(patch: Patch) -> None:
    patch.require(AgentActivity, "_lock", "_started", "_closed", "_session", "_speech_tasks")
    patch.require(
        AgentActivity, "_mcp_tools", "_rt_session", "_audio_recognition", "_tool_executor"
    )
    patch.require(AgentActivity, "_pause_scheduling_task", "current_speech")
    patch.require(SpeechHandle, "_mark_done")


def awaits_result(activity: Any) -> bool:
    return isinstance(activity.agent, AgentTask) and not activity.agent.done()


def unfinished(activity: Any) -> bool:
    return activity.agent._activity is activity or awaits_result(activity)


def tools_of_open_toolsets(call: Call) -> list[Task]:
    """After a healthy close, these run on in toolsets that the application keeps open."""
    own = [activity._tool_executor for activity in call.activities]
    running = _RunningTasks.get(call.session, {}).values()
    return [tool.exe_task for tool in running if tool.executor not in own]


def interrupt_speech(activity: Any) -> list[SpeechHandle]:
    """Unlike `activity.interrupt`, this calls no provider, so it cannot fail."""
    infos = map(_get_activity_task_info, activity._speech_tasks)
    handles = [activity.current_speech, *(info.speech_handle for info in infos if info)]
    return [speech.interrupt(force=True) for speech in handles if speech and not speech.done()]


def end_speech(activity: Any) -> None:
    """Free whatever awaits this activity's speech, even if the tasks behind it go on."""
    for speech in interrupt_speech(activity):
        speech._mark_done()


def stop_awaiting_transcript(activity: Any) -> None:
    if activity._audio_recognition is not None:
        activity._audio_recognition._final_transcript_received.set()


async def finish(call: Call, activity: Any) -> None:
    """Close an activity that upstream's close did not reach, or did not get through."""
    await activity.drain()
    activity._closed = False  # set before the work is done, it would make aclose() return at once
    await activity.aclose()
    if activity.agent._activity is activity:
        for step in enrol_activity(call, activity):
            if step.due:
                call.start_release(step)
        activity.agent._activity = None
    activity._closed = True
