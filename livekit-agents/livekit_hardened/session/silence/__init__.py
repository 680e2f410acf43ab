"""Times the silence in which a caller waits. This module tells the clock what the session does."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from livekit.agents import (
    AgentSession,
    AgentStateChangedEvent,
    ErrorEvent,
    FunctionToolsExecutedEvent,
    SpeechCreatedEvent,
    UserStateChangedEvent,
    llm,
    stt,
)
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition

from ...patching import Patch
from .. import lifecycle, playout
from ..call import Call
from ..state import call_of
from . import causes, owed, replies
from .clock import Clock


class _Running:
    clock: Clock | None = None


def start(call: Call) -> Clock:
    """The call's clock. It runs only once a fix has asked for it."""
    running = call.part(_Running)
    running.clock = running.clock or Clock(call)
    return running.clock


def _stop(call: Call) -> None:
    running = call.part(_Running)
    if clock := running.clock:
        running.clock = None
        clock.close()


def _clock_of(session: object) -> Clock | None:
    return call.part(_Running).clock if (call := call_of(session)) else None


def _on_event(note: Callable[[Clock, Any], object], call: Call, event: object) -> None:
    if clock := call.part(_Running).clock:
        note(clock, event)


def _review(self: AgentActivity, *_: object, **__: object) -> None:
    if clock := _clock_of(self._session):
        clock.review()


def _on_agent_state(clock: Clock, event: AgentStateChangedEvent) -> None:
    if event.new_state == "speaking":
        clock.agent_began()


def _on_user_state(clock: Clock, event: UserStateChangedEvent) -> None:
    if event.new_state == "speaking":
        clock.caller_began()
    else:
        clock.caller_stopped()


def _on_speech(clock: Clock, event: SpeechCreatedEvent) -> None:
    replies.follow(event, clock)
    clock.forget_noise()
    if event.source == "generate_reply":
        clock.server_owes, clock.reply_has_begun = None, True


def _on_tools(clock: Clock, event: FunctionToolsExecutedEvent) -> None:
    def after_the_handlers() -> None:  # which may cancel the reply
        if event.has_tool_reply:
            clock.server_owes = activity

    if (activity := clock.session._activity) and owed.server_answers_tools(activity):
        asyncio.get_running_loop().call_soon(after_the_handlers)


def _on_error(clock: Clock, event: ErrorEvent) -> None:
    if isinstance(event.error, stt.STTError):
        clock.deafness.note_error(event.error.error)
    elif isinstance(event.error, llm.RealtimeModelError):
        replies.note_realtime_error(clock.session.current_speech, event.error.error)


def _note_stt_event(self: AudioRecognition, ev: stt.SpeechEvent, *_: object, **__: object) -> None:
    is_final = ev.type is stt.SpeechEventType.FINAL_TRANSCRIPT  # an answer, even with no words
    has_words = ev.alternatives and ev.alternatives[0].text
    if (is_final or has_words) and (clock := _clock_of(self._session)):
        clock.stt_answered()


def _note_turn_detection(self: AudioRecognition, *_: object, **__: object) -> None:
    clock, task = _clock_of(self._session), self._end_of_turn_task
    if clock and task and not task.done():
        clock.review()
        task.add_done_callback(clock.review_safely)


def _note_turn(self: AgentActivity, *_: object, **__: object) -> None:
    # A model that takes turns itself may be answering by the time the session's own detector ends.
    if (clock := _clock_of(self._session)) and not owed.server_takes_turns(self):
        clock.turn_ended(self)
        if owed.turn_hook(self) and (detection := asyncio.current_task()):
            detection.remove_done_callback(clock.review_safely)  # the hook's end is reviewed


def _note_server_hears(self: AgentActivity, *_: object, **__: object) -> None:
    if clock := _clock_of(self._session):
        clock.reply_has_begun = False


def _note_interruption(self: AgentSession[Any], *_: object, **__: object) -> None:
    """It also drops a reply that a realtime model has not yet announced."""
    if clock := _clock_of(self):
        clock.server_owes = None


def _note_servers_turn(self: AgentActivity, *_: object, **__: object) -> None:
    clock = _clock_of(self._session)
    # Some plugins send this when the reply has been played, and not when the caller stops.
    answered = self._speech_q or (self._current_speech and not self._current_speech.done())
    if clock and not (answered or clock.reply_has_begun) and owed.server_takes_turns(self):
        clock.server_owes = self
        clock.turn_ended(self)


def _hand_off(self: AgentSession[Any], *_: object, **__: object) -> Iterator[None]:
    clock, task = _clock_of(self), asyncio.current_task()
    if clock is None or task is None:
        yield
        return
    clock.handoffs.append(task)
    task.get_loop().call_soon(clock.review_safely)  # by then it has the lock
    try:
        yield
    finally:
        clock.handoffs.remove(task)
        if clock.lost:  # the next agent has not been asked
            clock.lost.is_certain = False
        clock.review()


def plan(patch: Patch) -> None:
    """For `Patch.include`."""
    patch.include(playout.plan)
    owed.plan(patch)
    causes.plan(patch)
    replies.plan(patch)
    lifecycle.on_close(patch, _stop)
    lifecycle.on_event(patch, "agent_state_changed", partial(_on_event, _on_agent_state))
    lifecycle.on_event(patch, "user_state_changed", partial(_on_event, _on_user_state))
    lifecycle.on_event(patch, "speech_created", partial(_on_event, _on_speech))
    lifecycle.on_event(patch, "function_tools_executed", partial(_on_event, _on_tools))
    lifecycle.on_event(patch, "error", partial(_on_event, _on_error))
    patch.around(AgentSession, "_update_activity", _hand_off)
    # Upstream calls it whenever a speech is queued, and whenever a reply's or hook's task ends.
    patch.uses(AgentActivity, "_schedule_speech", "_wake_up_scheduling_task")
    patch.uses(AgentActivity, "_create_speech_task", "_wake_up_scheduling_task")
    patch.before(AgentActivity, "_wake_up_scheduling_task", _review)
    patch.after(AgentActivity, "_resume_authorization", _review)
    patch.after(AudioRecognition, "_run_eou_detection", _note_turn_detection)
    patch.after(AgentActivity, "on_end_of_turn", _note_turn)
    patch.after(AgentSession, "interrupt", _note_interruption)
    patch.before(AgentActivity, "_on_input_speech_started", _note_server_hears)
    patch.after(AgentActivity, "_on_input_speech_stopped", _note_servers_turn)
    patch.before(AudioRecognition, "_on_stt_event", _note_stt_event)
