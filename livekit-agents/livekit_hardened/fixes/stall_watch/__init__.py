"""Defect: a tool, hook, provider or output that hangs leaves the caller in silence, and neither
the operator nor the application is told.

Guarantee: one warning, span and `Stall` that name the cause, as docs/stalls.md describes, and each
turn's dead air in a histogram. It only watches. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from livekit.agents import (
    AgentSession,
    AgentStateChangedEvent,
    FunctionToolsExecutedEvent,
    SpeechCreatedEvent,
    UserStateChangedEvent,
)
from livekit.agents.voice import SpeechHandle, agent_activity
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition

from ...aio.waiting import Task
from ...patching import Original, Patch
from ...runtime.logs import guard
from ...session import lifecycle, playout
from ...session.call import Call, current_claim
from ...session.stall import Cause
from ...session.state import call_of
from . import causes, owed
from .clock import StallClock


class _Watch:
    clock: StallClock | None = None


def _clock_of(session: object) -> StallClock | None:
    clock = call.part(_Watch).clock if (call := call_of(session)) else None
    return None if clock is None or clock.closed else clock


def _safely(note: Callable[..., object], *args: object) -> None:
    with guard("watching for stalls"):
        note(*args)


def _start(call: Call) -> None:
    if _clock_of(call.session) is None:
        call.part(_Watch).clock = StallClock(call.session)


def _close(call: Call) -> None:
    if clock := _clock_of(call.session):
        clock.close()


def _on_agent_state(call: Call, event: AgentStateChangedEvent) -> None:
    if event.new_state == "speaking" and (clock := _clock_of(call.session)):
        clock.agent_began()


def _on_user_state(call: Call, event: UserStateChangedEvent) -> None:
    if (clock := _clock_of(call.session)) and event.new_state == "speaking":
        clock.caller_began()
    elif clock:
        clock.caller_stopped()


def _on_speech(call: Call, event: SpeechCreatedEvent) -> None:
    if event.source == "generate_reply" and (clock := _clock_of(call.session)):
        clock.expect_from_server(None)
        clock.reply_has_begun = True


def _on_tools(call: Call, event: FunctionToolsExecutedEvent) -> None:
    def after_the_handlers() -> None:  # which may cancel the reply
        if event.has_tool_reply and (clock := _clock_of(call.session)):
            clock.expect_from_server(activity)

    if (activity := call.session._activity) and owed.server_answers_tools(activity):
        asyncio.get_running_loop().call_soon(_safely, after_the_handlers)


def _review(self: AgentActivity, *_: object, **__: object) -> None:
    if clock := _clock_of(self._session):
        clock.review()


def _note_turn_detection(self: AudioRecognition, *_: object, **__: object) -> None:
    clock, task = _clock_of(self._session), self._end_of_turn_task
    if clock and task and not task.done():
        clock.review()
        task.add_done_callback(clock.review_after)


def _note_turn(self: AgentActivity, *_: object, **__: object) -> None:
    # A model that takes turns itself may be answering by the time the session's own detector ends.
    if (clock := _clock_of(self._session)) and not owed.server_takes_turns(self):
        clock.turn_ended(self)
        if owed.turn_hook(self) and (detection := asyncio.current_task()):
            detection.remove_done_callback(clock.review_after)  # the hook's end is reviewed


def _note_server_hears(self: AgentActivity, *_: object, **__: object) -> None:
    if clock := _clock_of(self._session):
        clock.reply_has_begun = False


def _note_interruption(self: AgentSession[Any], *_: object, **__: object) -> None:
    """It also drops a reply that a realtime model has not yet announced."""
    if clock := _clock_of(self):
        clock.expect_from_server(None)


def _note_servers_turn(self: AgentActivity, *_: object, **__: object) -> None:
    clock = _clock_of(self._session)
    # Some plugins send this when the reply has been played, and not when the caller stops.
    answered = self._speech_q or (self._current_speech and not self._current_speech.done())
    if clock and not (answered or clock.reply_has_begun) and owed.server_takes_turns(self):
        clock.expect_from_server(self)
        clock.turn_ended(self)


async def _hand_off(original: Original, self: AgentSession[Any], *args: Any, **kwargs: Any) -> Any:
    clock, task = _clock_of(self), asyncio.current_task()
    if clock is None or task is None:
        return await original(self, *args, **kwargs)
    clock.handoffs.append(task)
    task.get_loop().call_soon(_safely, clock.review)  # by then it has the lock
    try:
        return await original(self, *args, **kwargs)
    finally:
        clock.handoffs.remove(task)
        _safely(clock.review)


def _note_failure(session: AgentSession[Any], cause: Cause, error: BaseException) -> None:
    speech = agent_activity._SpeechHandleContextVar.get(None)
    if speech and not speech.interrupted and (clock := _clock_of(session)) and session._activity:
        clock.reply_failed(causes.failure(session._activity, cause, error))


def _follow_node(cause: Cause, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def note_end(task: Task) -> None:
        if claim and not task.cancelled() and (error := task.exception()):
            _safely(_note_failure, claim.call.session, cause, error)

    result, claim = original(*args, **kwargs), current_claim()
    with guard("watching for stalls"):
        result[0].add_done_callback(note_end)
    return result


def _note_speech_end(
    self: SpeechHandle, error: BaseException | None = None, *_: object, **__: object
) -> None:
    if error is not None and (claim := current_claim()):
        activity = claim.call.session._activity
        if activity and activity.realtime_llm_session:
            _note_failure(claim.call.session, "realtime", error)


def plan(patch: Patch) -> None:
    patch.include(playout.plan)
    owed.plan(patch)
    causes.plan(patch)
    lifecycle.on_start(patch, _start)
    lifecycle.on_close(patch, _close)
    lifecycle.on_event(patch, "agent_state_changed", _on_agent_state)
    lifecycle.on_event(patch, "user_state_changed", _on_user_state)
    lifecycle.on_event(patch, "speech_created", _on_speech)
    lifecycle.on_event(patch, "function_tools_executed", _on_tools)
    patch.wrap(AgentSession, "_update_activity", _hand_off)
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
    patch.wrap(agent_activity, "perform_llm_inference", functools.partial(_follow_node, "llm"))
    patch.wrap(agent_activity, "perform_tts_inference", functools.partial(_follow_node, "tts"))
    patch.before(SpeechHandle, "_mark_done", _note_speech_end)
