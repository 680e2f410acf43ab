"""Whether a session owes its caller a reply, read from the session's own state."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from livekit import rtc
from livekit.agents import AgentSession, llm
from livekit.agents.voice import SpeechHandle, agent
from livekit.agents.voice.agent_activity import AgentActivity

from ...aio.waiting import Task
from ...patching import Patch, Slot

_greeted = Slot[bool]("greeted")


def may_speak(session: AgentSession[Any]) -> bool:
    """Not without audio, nor while answering-machine detection holds the agent back."""
    if session._closing or (output := session.output).audio is None or not output.audio_enabled:
        return False
    return session._activity is None or session._activity._authorization_allowed.is_set()


def caller(session: AgentSession[Any]) -> rtc.RemoteParticipant | None:
    try:
        return session._room_io.linked_participant if session._room_io else None
    except asyncio.CancelledError:  # the room's I/O was closed while it waited for one
        return None


def caller_is_absent(session: AgentSession[Any]) -> bool:
    """A greeting may be ready long before anyone has joined or picked up."""
    if (person := caller(session)) is None:
        return session._room_io is not None
    return person.attributes.get("sip.callStatus") in ("dialing", "ringing")


def speeches(activity: AgentActivity) -> Iterator[SpeechHandle]:
    """Those that play, wait their turn or wait for a tool. A preemptive one is none of these."""
    for task in activity._speech_tasks:
        info = agent._get_activity_task_info(task)
        if info and (speech := info.speech_handle) and speech.scheduled and not speech.done():
            yield speech


def is_replying(activity: AgentActivity) -> bool:
    if not activity._speech_tasks:  # the hooks run in these too
        return False
    return has_speech(activity) or bool(turn_hook(activity) or greeting_hook(activity))


def has_speech(activity: AgentActivity) -> bool:
    return any(not speech.interrupted for speech in speeches(activity))


def needs_transcripts(activity: AgentActivity) -> bool:
    """Whether the caller's speech gets a reply if, and only if, the STT finds words in it."""
    if activity.stt is None or activity.llm is None or server_takes_turns(activity):
        return False
    return activity._turn_detection != "manual" and activity.session.input.audio_enabled


def turn_detection(activity: AgentActivity) -> Task | None:
    """The task that decides whether the caller has finished."""
    recognition = activity._audio_recognition
    return _if_it_leads_to_a_reply(activity, recognition._end_of_turn_task if recognition else None)


def turn_hook(activity: AgentActivity) -> Task | None:
    return _if_it_leads_to_a_reply(activity, activity._user_turn_completed_atask)


def greeting_hook(activity: AgentActivity) -> Task | None:
    """`on_enter` may run for the whole call, so it counts only until someone has spoken."""
    if _greeted.get(activity):
        return None
    return _if_it_leads_to_a_reply(activity, activity._on_enter_task)


def end_greeting(activity: AgentActivity) -> None:
    _greeted.set(activity, True)


def _if_it_leads_to_a_reply(activity: AgentActivity, task: Task | None) -> Task | None:
    return None if task is None or task.done() or activity.llm is None else task


def server_takes_turns(activity: AgentActivity) -> bool:
    """Whether a realtime model answers by itself when the caller stops."""
    model = activity.llm
    if not isinstance(model, llm.RealtimeModel):
        return False
    # OpenAI's can detect turns and leave the reply to the application.
    options = getattr(getattr(model, "_opts", None), "turn_detection", None)
    if getattr(options, "create_response", None) is False:
        return False
    return bool(getattr(activity, "_rt_turn_detection_enabled", model.capabilities.turn_detection))


def server_answers_tools(activity: AgentActivity) -> bool:
    session = activity.realtime_llm_session
    return session is not None and session.realtime_model.capabilities.auto_tool_reply_generation


def plan(patch: Patch) -> None:
    patch.uses(AgentActivity, "_create_speech_task", "_set_activity_task_info", "_speech_tasks")
    patch.uses(AgentActivity, "on_end_of_turn", "_create_speech_task")
