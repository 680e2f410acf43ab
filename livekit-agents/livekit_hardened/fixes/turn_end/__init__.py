"""Defect: a turn never ends if the STT gives interim words and no final ones or, where it decides
turns, no end of speech.

Guarantee: the turn ends after 6 s of quiet, and what the STT sends late does not repeat it. Manual
turns, and words that the application may be filtering, are left alone.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import dataclasses
from typing import Any

from livekit.agents import ConversationItemAddedEvent, stt
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition

from ...aio.waiting import now
from ...patching import Original, Patch, Slot
from ...providers.transcription.habits import turn_limit
from ...runtime.logs import guard, logger
from ...session import lifecycle
from ...session.call import Call
from .filters import may_filter, providers_of
from .late_words import LateWords

QUIET = 6.0
_MARGIN = 1.0  # beyond the STT's own limit, for its answer to arrive

_Type = stt.SpeechEventType
_INTERIM = (_Type.INTERIM_TRANSCRIPT, _Type.PREFLIGHT_TRANSCRIPT)


class _OpenTurn:
    def __init__(self, activity: AgentActivity, recognition: AudioRecognition) -> None:
        self._activity, self._recognition = activity, recognition
        self._interim: stt.SpeechData | None = None
        self._lacks_end = self._was_given_end = False
        self._quiet_since = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._ours: list[stt.SpeechEvent] = []
        self._late: LateWords | None = None

    def receive(self, event: stt.SpeechEvent) -> stt.SpeechEvent | None:
        """Returns what upstream is to see of it."""
        if self._ours and event is self._ours[0]:
            return self._ours.pop(0)
        if event.type is _Type.START_OF_SPEECH:
            self.note_speech()
        elif event.type is _Type.END_OF_SPEECH:
            is_repeat = self._was_given_end and not self._lacks_end
            self._lacks_end = self._was_given_end = False
            if is_repeat:
                return None
        elif event.type in (*_INTERIM, _Type.FINAL_TRANSCRIPT) and event.alternatives:
            words, is_final = event.alternatives[0], event.type is _Type.FINAL_TRANSCRIPT
            if self._late and words.text:
                if not (text := self._late.what_is_new(words.text, is_final=is_final)):
                    return None
                words = dataclasses.replace(words, text=text)
                event = dataclasses.replace(event, alternatives=[words])
            if words.text and (is_final or not self._interim or words.text != self._interim.text):
                self._quiet_since = now()
            self._interim = words if words.text and not is_final else None
            self._lacks_end |= bool(words.text) and self._recognition._turn_detection_mode == "stt"
        self._set_timer()
        return event

    def note_speech(self) -> None:
        self._quiet_since, self._was_given_end = now(), False
        if self._late:
            self._late.has_spoken = True

    def note_quiet(self) -> None:
        self._quiet_since = now()
        self._set_timer()

    def forget(self) -> None:
        self._interim, self._lacks_end = None, False
        self._set_timer()

    def _set_timer(self) -> None:
        is_open = self._interim is not None or self._lacks_end
        if is_open and self._timer is None:
            self._wake_at(self._quiet_since + QUIET)
        elif self._timer and not is_open:
            self._timer.cancel()
            self._timer = None

    def _wake_at(self, when: float) -> None:
        self._timer = asyncio.get_running_loop().call_at(when, self._look)

    def _look(self) -> None:
        self._timer = None
        with guard("ending a turn"):
            if not self._may_be_ended():
                self.forget()
            elif self._recognition._vad_speech_started:
                pass  # `note_quiet` follows
            elif now() < (due := self._quiet_since + self._patience()) - 1e-3:
                self._wake_at(due)
            elif self._activity.current_speech:
                self._wake_at(now() + 1)
            else:
                self._end()

    def _may_be_ended(self) -> bool:
        activity, recognition = self._activity, self._recognition
        session, model = activity.session, activity._rt_session
        is_leaving = activity.scheduling_paused or activity._new_turns_blocked or session._closing
        is_theirs = recognition._turn_detection_mode == "manual" or session._user_turn_claims
        model_decides = model and model.realtime_model.capabilities.turn_detection
        if is_leaving or is_theirs or model_decides:
            return False
        return session.input.audio_enabled and not may_filter(activity)

    def _patience(self) -> float:
        endpointing = self._recognition._endpointing
        decides = self._recognition._turn_detection_mode == "stt"
        own = (turn_limit(each, decides) + _MARGIN for each in providers_of(self._activity.stt))
        return max(QUIET, endpointing.min_delay, endpointing.max_delay, *own)

    def _end(self) -> None:
        recognition, words, lacks_end = self._recognition, self._interim, self._lacks_end
        self.forget()
        # Plugins drop the empty transcript that takes back words found in mere noise.
        was_heard = recognition._vad is None or recognition._last_speaking_time is not None
        if not (words and was_heard and words.text == recognition._audio_interim_transcript):
            words = None
        events = [stt.SpeechEvent(_Type.FINAL_TRANSCRIPT, alternatives=[words])] if words else []
        if lacks_end and (words or recognition._audio_transcript):
            events.append(stt.SpeechEvent(_Type.END_OF_SPEECH))
        if events and (pipeline := recognition._stt_pipeline) and not pipeline.event_ch.closed:
            logger.warning("the STT has not ended the caller's turn; ending it")
            self._late = LateWords(words.text if words else "", has_vad=bool(recognition._vad))
            self._ours, self._was_given_end = events, lacks_end
            for event in events:
                pipeline.event_ch.send_nowait(event)


_turn = Slot[_OpenTurn]("open_turn")


def _on_stt_event(
    original: Original, self: AudioRecognition, ev: stt.SpeechEvent, *args: Any, **kwargs: Any
) -> Any:
    passed: stt.SpeechEvent | None = ev
    with guard("following a turn"):
        if isinstance(activity := self._hooks, AgentActivity):
            passed = (_turn.get(self) or _turn.set(self, _OpenTurn(activity, self))).receive(ev)
    return original(self, passed, *args, **kwargs) if passed else asyncio.sleep(0)


def _note_speech(self: AgentActivity, *_: Any, **__: Any) -> None:
    if turn := _turn.get(self._audio_recognition):
        turn.note_speech()


def _note_quiet(self: AgentActivity, *_: Any, **__: Any) -> None:
    if turn := _turn.get(self._audio_recognition):
        turn.note_quiet()


def _forget(self: AgentActivity, *_: Any, **__: Any) -> None:
    if turn := _turn.get(self._audio_recognition):
        turn.forget()


def _note_item(call: Call, event: ConversationItemAddedEvent) -> None:
    """The call has moved on, and old words could be taken as the answer to a newer question."""
    item = event.item
    if item.type == "message" and not item.interrupted and (activity := call.session._activity):
        _forget(activity)


def plan(patch: Patch) -> None:
    lifecycle.on_event(patch, "conversation_item_added", _note_item)
    patch.wrap(AudioRecognition, "_on_stt_event", _on_stt_event, bare=True)
    patch.before(AgentActivity, "on_start_of_speech", _note_speech)
    patch.before(AgentActivity, "on_end_of_speech", _note_quiet)
    for method in ("clear_user_turn", "commit_user_turn", "_close_session"):
        patch.before(AgentActivity, method, _forget)
