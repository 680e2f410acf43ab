"""Defect: what the caller says during a handoff vanishes. The agent that is leaving drops its
transcripts, and nobody gets the audio until the next one has started.

Guarantee: the words are in the history, once, unless that would take them past either agent's own
`on_user_turn_completed`. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from livekit import rtc
from livekit.agents import Agent, AgentSession, llm
from livekit.agents.voice.agent_activity import AgentActivity, _ReusableResources
from livekit.agents.voice.audio_recognition import AudioRecognition, _EndOfTurnInfo, _STTPipeline

from ...patching import Original, Patch, Slot, has_plain_method, log_own_error, wrap_subclass

MOST_HELD_SECONDS = 10.0
BRIEF_SECONDS = 0.5
"""After a gap this short, a transcript is of earlier words, which stock passes on too."""
_HOOK = "on_user_turn_completed"


def _keeps_words(activity: AgentActivity) -> bool:
    """In a close upstream keeps them itself, and a realtime model keeps its own."""
    return isinstance(activity.llm, llm.LLM) and not activity.session._closing


def _drops_turns(activity: AgentActivity) -> bool:
    return (activity.scheduling_paused or activity._new_turns_blocked) and _keeps_words(activity)


def _has_own_hook(agent: Agent) -> bool:
    return getattr(getattr(agent, _HOOK), "__module__", None) != Agent.__module__


def _was_given_conversation(following: Agent, leaving: Agent) -> bool:
    """By the caller's last message, or before the first by any item that is not instructions."""
    items = leaving._chat_ctx.items
    heard = [item for item in items if item.type == "message" and item.role == "user"]
    others = (item for item in items if item.type != "message" or item.role == "assistant")
    given = {item.id for item in following._chat_ctx.items}
    return any(item.id in given for item in heard[-1:] or others)


def _keep(activity: AgentActivity, message: llm.ChatMessage, *, hook_ran: bool = False) -> None:
    session, leaving = activity.session, activity.agent
    if not message.content or message.content == [""] or session.history.get_by_id(message.id):
        return
    following = session._next_activity.agent if session._next_activity else session.current_agent
    if not hook_ran and (_has_own_hook(leaving) or _has_own_hook(following)):
        return  # it may redact or refuse; and to run it now could start a second handoff
    # The next agent's context was as a rule copied before the caller said this.
    for agent in (leaving, following) if _was_given_conversation(following, leaving) else [leaving]:
        if agent._chat_ctx.get_by_id(message.id) is None:
            agent._chat_ctx.insert(message)
    session._conversation_item_added(message)


def _message(activity: AgentActivity, info: _EndOfTurnInfo, ended_at: float) -> llm.ChatMessage:
    return llm.ChatMessage(
        role="user",
        content=[info.new_transcript],
        transcript_confidence=info.transcript_confidence,
        metrics=activity._init_metrics_from_end_of_turn(info),
        created_at=ended_at,
    )


def _on_end_of_turn(self: AgentActivity, info: _EndOfTurnInfo, *_: Any, **__: Any) -> None:
    if _drops_turns(self):
        _keep(self, _message(self, info, time.time()))


@dataclass
class _Turn:
    """A turn that ended before the handoff, which may yet overtake it."""

    activity: AgentActivity
    hook_ran: bool = False
    handed_off: bool = False
    """By its own hook, which has the words and may pass them on itself."""
    dropped: llm.ChatMessage | None = None
    """As the hook left it. A hook that raises, as with `StopResponse`, has refused the turn."""


_turn = Slot[_Turn]("turn")  # on its task
_in_hook: ContextVar[_Turn | None] = ContextVar("in_hook", default=None)  # and in the hook's tasks


def _note_handoff(*_: Any, **__: Any) -> None:
    if turn := _in_hook.get():
        turn.handed_off = True


def _note_default_hook(*_: Any, **__: Any) -> None:
    """It never waits, so no handoff can overtake it."""
    if turn := _turn.get(asyncio.current_task()):
        turn.hook_ran = True


async def _run_hook(original: Original, self: Agent, *args: Any, **kwargs: Any) -> Any:
    if (turn := _turn.get(asyncio.current_task())) is None or turn.hook_ran:
        return await original(self, *args, **kwargs)
    turn.hook_ran = True
    _in_hook.set(turn)
    try:
        result = await original(self, *args, **kwargs)
    finally:
        _in_hook.set(None)
    if _drops_turns(turn.activity) and not turn.handed_off:
        given = (*args, *kwargs.values())
        turn.dropped = next((each for each in given if isinstance(each, llm.ChatMessage)), None)
    return result


def _watch_hook(activity: AgentActivity) -> _Turn | None:
    """None if the hook is no plain method of the class, so that we cannot see what it decides."""
    agent = activity.agent
    if not has_plain_method(agent, _HOOK):
        return None
    if _has_own_hook(agent):  # a wrapper of the default would hide the hook of a later base class
        wrap_subclass(type(agent), _HOOK, _run_hook)
    return _turn.set(asyncio.current_task(), _Turn(activity))


async def _run_turn(
    original: Original,
    self: AgentActivity,
    old_task: object,
    info: _EndOfTurnInfo,
    *args: Any,
    **kwargs: Any,
) -> None:
    turn, ended_at = None, time.time()
    try:
        turn = _watch_hook(self)
    except Exception:
        log_own_error("watching a turn")
    try:
        await original(self, old_task, info, *args, **kwargs)
    finally:
        _turn.clear(asyncio.current_task())  # upstream keeps every turn's task
    try:
        if turn and turn.dropped:
            _keep(self, turn.dropped, hook_ran=True)
        elif turn and not turn.hook_ran and not info.skip_reply and _drops_turns(self):
            speech = self.current_speech
            if speech is None or speech.allow_interruptions:  # else not dropped for the handoff
                _keep(self, _message(self, info, ended_at))
    except Exception:
        log_own_error("keeping a turn")


class _Gap:
    """Takes the caller's audio from when one agent stops listening until the next has started."""

    def __init__(self) -> None:
        self.stt: _STTPipeline | None = None
        """The stream that the next agent takes over, with the transcripts that wait in it."""
        self.seconds_streamed = 0.0
        self._held: deque[rtc.AudioFrame] = deque()
        self._seconds = 0.0

    def push(self, activity: AgentActivity, frame: rtc.AudioFrame, *args: Any, **kw: Any) -> None:
        stt = self.stt
        is_live = stt and not stt._pump_task.done() and not stt.audio_ch.closed
        if stt and is_live and not self._held:
            stt.audio_ch.send_nowait(frame)
            self.seconds_streamed += frame.duration
            AgentActivity.push_audio(activity, frame, *args, **kw)  # the VAD may still listen
            return
        self._held.append(frame)
        self._seconds += frame.duration
        while self._seconds > MOST_HELD_SECONDS:
            self._seconds -= self._held.popleft().duration

    def replay(self, activity: AgentActivity, *, is_shared: bool) -> None:
        recognition = activity._audio_recognition
        stt = recognition._stt_pipeline if recognition else None
        if activity._rt_session is not None:
            for frame in self._held:
                activity.push_audio(frame)
        elif self._held and stt is not None:
            # Not to the VAD, which would take an old cough for an interruption of the greeting.
            for frame in self._held:
                stt.audio_ch.send_nowait(frame)
            if not is_shared:
                # Once its first step has noted the time: its audio began that much earlier.
                asyncio.get_running_loop().call_soon(_backdate, stt, self._seconds)

    def forget(self) -> None:
        self._held.clear()
        self._seconds = self.seconds_streamed = 0.0


def _backdate(stt: _STTPipeline, seconds: float) -> None:
    stt.input_started_at = (stt.input_started_at or time.time()) - seconds


_gap = Slot[_Gap]("gap")  # on the activities at both ends


def _open_gap(
    leaving: AgentActivity, following: AgentActivity, stt: _STTPipeline | None = None
) -> None:
    if following._started:
        return  # a turn would interrupt the tool that awaits the task, and fail its next task
    if following._turn_detection == "manual":
        return  # the application could not clear what is held
    gap = _gap.get(leaving) or _Gap()  # it has one if it failed to start
    gap.stt = stt or gap.stt
    for activity in (leaving, following):
        _gap.set(activity, gap)
        # On the object, so that outside a handoff a frame costs nothing more.
        vars(activity)["push_audio"] = functools.partial(gap.push, activity)


def _close_gap(self: AgentActivity, *_: Any, **__: Any) -> None:
    if _gap.get(self):
        _gap.clear(self)
        del vars(self)["push_audio"]


async def _detach(
    original: Original, self: AgentActivity, new_activity: AgentActivity, *args: Any, **kw: Any
) -> Any:
    taken: _ReusableResources = await original(self, new_activity, *args, **kw)
    try:
        had_only_stt = self._rt_session is None and taken.rt_session is None
        if taken.stt_pipeline and had_only_stt and isinstance(new_activity.llm, llm.LLM):
            _open_gap(self, new_activity, taken.stt_pipeline)
        elif taken.rt_session:
            _open_gap(self, new_activity)
    except Exception:
        log_own_error("listening during a handoff")
    return taken


async def _close_session(original: Original, self: AgentActivity, *args: Any, **kw: Any) -> Any:
    following, recognition = self.session._next_activity, self._audio_recognition
    if following is None or self.session._activity is not self:
        return await original(self, *args, **kw)
    _open_gap(self, following)
    # A stream that is passed on will still give the final form of its interim words.
    stream_ends = recognition is not None and recognition._stt_pipeline is not None
    try:
        return await original(self, *args, **kw)
    finally:
        try:
            if recognition is not None and _keeps_words(self):
                _keep_unfinished_turn(self, recognition, with_interim=stream_ends)
        except Exception:
            log_own_error("keeping a turn")


def _keep_unfinished_turn(
    activity: AgentActivity, recognition: AudioRecognition, *, with_interim: bool
) -> None:
    if recognition._turn_detection_mode == "manual":  # the application has not committed it
        return
    interim = recognition._audio_interim_transcript if with_interim else ""
    words = f"{recognition._audio_transcript} {interim}".strip()
    recognition._audio_transcript = recognition._audio_interim_transcript = ""
    _keep(activity, llm.ChatMessage(role="user", content=[words]))


async def _start(original: Original, self: AgentActivity, *args: Any, **kwargs: Any) -> Any:
    result = await original(self, *args, **kwargs)
    if gap := _gap.get(self):
        recognition = self._audio_recognition
        is_shared = recognition is not None and recognition._stt_pipeline is gap.stt
        gap.stt = None  # the agent has it now
        # After the first step of on_enter, which may mute the caller for its greeting.
        asyncio.get_running_loop().call_soon(_catch_up, self, gap, is_shared)
    return result


def _catch_up(activity: AgentActivity, gap: _Gap, is_shared: bool) -> None:
    try:
        _close_gap(activity)
        if activity.session.input.audio_enabled:
            gap.replay(activity, is_shared=is_shared)
        elif gap.seconds_streamed > BRIEF_SECONDS:
            recognition = activity._audio_recognition
            if recognition and recognition._end_of_turn_task:  # early releases let it run on
                recognition._end_of_turn_task.cancel()
            activity.clear_user_turn()
    except Exception:
        log_own_error("replaying the audio of a handoff")
    gap.forget()


def plan(patch: Patch) -> None:
    patch.require(AgentSession, "_closing", "_activity", "_next_activity")
    patch.calls(AgentSession, "_conversation_item_added", ...)
    patch.require(Agent, "_chat_ctx")
    patch.awaits(Agent, _HOOK, ..., ...)
    patch.uses(AgentActivity, None, _HOOK)
    patch.require(AgentActivity, "scheduling_paused", "_new_turns_blocked", "current_speech")
    patch.require(AgentActivity, "_audio_recognition", "_rt_session", "llm", "session", "agent")
    patch.calls(AgentActivity, "_init_metrics_from_end_of_turn", ...)
    patch.require(AgentActivity, "_started", "_turn_detection")
    patch.calls(AgentActivity, "push_audio", ...)
    patch.calls(AgentActivity, "clear_user_turn")
    patch.uses(AgentActivity, "on_end_of_turn", "_new_turns_blocked", "_closing")
    patch.require(AudioRecognition, "_audio_transcript", "_audio_interim_transcript")
    patch.require(AudioRecognition, "_stt_pipeline", "_turn_detection_mode", "_end_of_turn_task")
    patch.require(_EndOfTurnInfo, "new_transcript", "transcript_confidence", "skip_reply")
    patch.require(_ReusableResources, "stt_pipeline", "rt_session")
    patch.require(_STTPipeline, "audio_ch", "_pump_task", "input_started_at")
    patch.before(Agent, _HOOK, _note_default_hook)
    patch.before(AgentActivity, "on_end_of_turn", _on_end_of_turn)
    patch.wrap(AgentActivity, "_user_turn_completed_task", _run_turn)
    patch.wrap(AgentActivity, "_detach_reusable_resources", _detach)
    patch.wrap(AgentActivity, "_close_session", _close_session)
    patch.wrap(AgentActivity, "start", _start)
    patch.before(AgentActivity, "resume", _close_gap)
    patch.before(AgentSession, "update_agent", _note_handoff)
