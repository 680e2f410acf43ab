"""Defect: `user_turn_limit.max_duration` is checked only on a final transcript, so hold music or
noise that gives none holds the turn for ever.

Guarantee: it fires once for each stretch of sound that outlasts it and has no words. Words that
the application may be holding back are left alone.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import math
from typing import Any

from livekit.agents import UserInputTranscribedEvent, UserStateChangedEvent
from livekit.agents.llm import RealtimeModel
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.events import AgentStateChangedEvent, UserTurnExceededEvent

from ..aio.waiting import now
from ..patching import Patch
from ..runtime.logs import guard
from ..session import lifecycle
from ..session.call import Call
from ..session.filters import may_filter, providers_of
from ..session.state import call_of

GAP = 1.5
"""A shorter silence does not end a stretch."""
INTERIM_DUE, FINAL_DUE = 5.0, 30.0
"""Sound that gives no words for so long is no talker, for whom upstream fires on a transcript."""
NO_WORDS = "[sound without words]"
"""On stock a transcript is never empty. The turn's earlier words may not have been masked yet."""


class _Sound:
    began_at = words_at = -math.inf
    ended_at = -math.inf
    has_fired = False
    timer: asyncio.TimerHandle | None = None


def _limit(call: Call) -> float | None:
    return call.session.options.turn_handling["user_turn_limit"].get("max_duration")


def _note_caller(call: Call, event: UserStateChangedEvent) -> None:
    if _limit(call) is None:
        return
    sound = call.part(_Sound)
    if event.old_state == "speaking":
        sound.ended_at = now()
    elif event.new_state == "speaking" and now() - sound.ended_at > GAP:
        sound.began_at, sound.has_fired = now(), False
    _look(call)


def _note_agent(call: Call, event: AgentStateChangedEvent) -> None:
    """As upstream does, count only the time in which the agent has had no chance to speak."""
    if event.old_state == "speaking" and _limit(call) is not None:
        call.part(_Sound).began_at = now()
        _look(call)


def _note_words(call: Call, event: UserInputTranscribedEvent) -> None:
    if event.transcript and _limit(call) is not None:
        call.part(_Sound).words_at = now()


def _words_due(activity: AgentActivity) -> float:
    # OpenAI's interim words come only once the caller has stopped.
    is_prompt = all(
        each.capabilities.interim_results and ".openai." not in each.label
        for each in providers_of(activity.stt)
    )
    return INTERIM_DUE if is_prompt else FINAL_DUE


def _look(call: Call) -> None:
    with guard("limiting a turn"):
        sound, session, limit = call.part(_Sound), call.session, _limit(call)
        if sound.timer:
            sound.timer.cancel()
        if limit is None or sound.has_fired or call.closing or not (activity := session._activity):
            return
        recognition = activity._audio_recognition
        if not (recognition and recognition._stt) or recognition._turn_detection_mode == "manual":
            return
        if isinstance(activity.llm, RealtimeModel) and activity.llm.capabilities.user_transcription:
            return  # the STT's words are then no events, so a talker would seem to have none
        is_one_sided = session.user_state == "speaking" and session.agent_state != "speaking"
        if not (is_one_sided and session.input.audio_enabled) or session._user_turn_claims:
            return
        wordless_since = max(sound.began_at, sound.words_at)
        due = max(sound.began_at + limit, wordless_since + _words_due(activity))
        if now() < due - 1e-3:
            sound.timer = asyncio.get_running_loop().call_at(due, _look, call)
        elif not may_filter(activity):
            event = UserTurnExceededEvent(
                transcript=NO_WORDS,
                accumulated_transcript=NO_WORDS,
                accumulated_word_count=0,
                duration=now() - sound.began_at,
            )
            activity.on_user_turn_exceeded(event)


def _note_fired(self: AgentActivity, *_: Any, **__: Any) -> None:
    if call := call_of(self.session):
        call.part(_Sound).has_fired = True


def plan(patch: Patch) -> None:
    lifecycle.on_event(patch, "user_state_changed", _note_caller)
    lifecycle.on_event(patch, "agent_state_changed", _note_agent)
    lifecycle.on_event(patch, "user_input_transcribed", _note_words)
    patch.before(AgentActivity, "on_user_turn_exceeded", _note_fired)
