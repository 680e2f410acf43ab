"""Defect: a turn never ends if the STT gives interim words and no final ones or, where it decides
turns, no end of speech.

Guarantee: the turn ends after 6 s of quiet, and the same words, sent late, do not repeat it. No
tool runs until the STT bears it out. Manual turns, and words that the application may filter or
act on by other means, are left alone.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from livekit.agents import AgentStateChangedEvent, ConversationItemAddedEvent, RunContext, llm, stt
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import AudioRecognition
from livekit.agents.voice.tool_executor import _ToolExecutor

from ...aio.waiting import now
from ...patching import Original, Patch, Slot
from ...providers.repeatable import may_race
from ...providers.transcription.habits import turn_limit
from ...runtime.logs import guard, logger
from ...session import lifecycle
from ...session.call import Call
from ...session.filters import application_handles, may_filter, overrides, providers_of
from .guess import Guess

QUIET = 6.0
_HOOKS = ("on_user_turn_completed", "llm_node")
_EVENTS = ("user_input_transcribed", "conversation_item_added")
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
        self.guess: Guess | None = None

    def admits(self, event: stt.SpeechEvent) -> bool:
        """Whether upstream is to see it."""
        if self._ours and event is self._ours[0]:
            del self._ours[0]
            return True
        if event.type is _Type.START_OF_SPEECH:
            self.note_speech()
        elif event.type is _Type.END_OF_SPEECH:
            is_repeat = self._was_given_end and not self._lacks_end
            self._lacks_end = self._was_given_end = False
            if self.guess:
                self.guess.note_end_of_speech()
            if is_repeat:
                return False
        elif event.type in (*_INTERIM, _Type.FINAL_TRANSCRIPT) and event.alternatives:
            words, is_final = event.alternatives[0], event.type is _Type.FINAL_TRANSCRIPT
            if self.guess and self.guess.is_repeated_by(words.text, is_final=is_final):
                return False
            if self.guess and is_final and words.text:
                self._take_back(self.guess)
            if words.text and (is_final or not self._interim or words.text != self._interim.text):
                self._quiet_since = now()
            self._interim = words if words.text and not is_final else None
            self._lacks_end |= bool(words.text) and self._recognition._turn_detection_mode == "stt"
        self._set_timer()
        return True

    def _take_back(self, guess: Guess) -> None:
        """If the guessed words are not yet a turn, the STT's own take their place."""
        pending = self._recognition._audio_transcript
        if guess.interim and not guess.has_reply and pending.endswith(guess.interim):
            self._recognition._audio_transcript = pending.removesuffix(guess.interim).rstrip()
            self.guess = None

    def note_speech(self) -> None:
        self._quiet_since, self._was_given_end = now(), False
        if self.guess:
            self.guess.note_speech()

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
        session, model = activity.session, activity.llm
        is_leaving = activity.scheduling_paused or activity._new_turns_blocked or session._closing
        is_theirs = recognition._turn_detection_mode == "manual" or session._user_turn_claims
        # Only a tool can be made to wait for the STT. A hook or a stateful model would act at once.
        is_inert = isinstance(model, llm.LLM) and may_race(None, model, activity.tools)
        if is_leaving or is_theirs or not (is_inert and session.input.audio_enabled):
            return False
        if self._interim and any(application_handles(session, event) for event in _EVENTS):
            return False  # a handler would take the words for final ones
        return not (may_filter(activity) or any(overrides(activity.agent, h) for h in _HOOKS))

    def _patience(self) -> float:
        endpointing = self._recognition._endpointing
        decides = self._recognition._turn_detection_mode == "stt"
        providers = providers_of(self._activity.stt)
        own = [turn_limit(each, decides) for each in providers]
        # Until its timeout, an adapter takes its STT for healthy. Then a backup may have the words.
        own += [a._attempt_timeout for a in providers if isinstance(a, stt.FallbackAdapter)]
        longest = max(own, default=0) + _MARGIN
        return max(QUIET, endpointing.min_delay, endpointing.max_delay, longest)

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
            self.guess = Guess(words.text if words else "", lacks_end=lacks_end)
            self._ours, self._was_given_end = events, lacks_end
            for event in events:
                pipeline.event_ch.send_nowait(event)


_turn = Slot[_OpenTurn]("open_turn")
_rests_on = Slot[Guess]("guess")


def _on_stt_event(
    original: Original, self: AudioRecognition, ev: stt.SpeechEvent, *args: Any, **kwargs: Any
) -> Any:
    is_admitted = True
    with guard("following a turn"):
        if isinstance(activity := self._hooks, AgentActivity):
            is_admitted = (_turn.get(self) or _turn.set(self, _OpenTurn(activity, self))).admits(ev)
    return original(self, ev, *args, **kwargs) if is_admitted else asyncio.sleep(0)


def _passing_on(note: Callable[[_OpenTurn], None]) -> Callable[..., None]:
    def pass_on(self: AgentActivity, *_: Any, **__: Any) -> None:
        if turn := _turn.get(self._audio_recognition):
            note(turn)

    return pass_on


_forget = _passing_on(_OpenTurn.forget)


def _note_item(call: Call, event: ConversationItemAddedEvent) -> None:
    """The call has moved on, and old words could be taken as the answer to a newer question."""
    item = event.item
    if item.type == "message" and not item.interrupted and (activity := call.session._activity):
        _forget(activity)


def _guess_of(activity: AgentActivity | None) -> Guess | None:
    turn = _turn.get(activity._audio_recognition) if activity else None
    return turn.guess if turn else None


def _note_agent(call: Call, event: AgentStateChangedEvent) -> None:
    if event.new_state == "speaking" and (guess := _guess_of(call.session._activity)):
        guess.agent_has_spoken = True


def _note_leaving(self: AgentActivity, *_: Any, **__: Any) -> None:
    if guess := _guess_of(self):
        guess.give_up()


def _note_reply(self: AgentActivity, speech: SpeechHandle, *_: Any, **__: Any) -> None:
    is_new_reply = speech.input_details.modality == "audio" and not speech.scheduled
    if is_new_reply and (guess := _guess_of(self)) and guess.covers_next_reply():
        _rests_on.set(speech, guess)


def _execute(
    original: Original, self: _ToolExecutor, *, run_ctx: RunContext[Any], **kwargs: Any
) -> Any:
    async def once_permitted(guess: Guess) -> Any:
        await guess.permit_tool(run_ctx.speech_handle)
        return await original(self, run_ctx=run_ctx, **kwargs)

    guess = _rests_on.get(run_ctx.speech_handle)
    return once_permitted(guess) if guess else original(self, run_ctx=run_ctx, **kwargs)


def plan(patch: Patch) -> None:
    lifecycle.on_event(patch, "agent_state_changed", _note_agent)
    patch.before(AgentActivity, "_schedule_speech", _note_reply)
    patch.before(AgentActivity, "drain", _note_leaving)
    patch.wrap(_ToolExecutor, "execute", _execute, bare=True)
    lifecycle.on_event(patch, "conversation_item_added", _note_item)
    patch.wrap(AudioRecognition, "_on_stt_event", _on_stt_event, bare=True)
    patch.before(AgentActivity, "on_start_of_speech", _passing_on(_OpenTurn.note_speech))
    patch.before(AgentActivity, "on_end_of_speech", _passing_on(_OpenTurn.note_quiet))
    for method in ("clear_user_turn", "commit_user_turn", "_close_session"):
        patch.before(AgentActivity, method, _forget)
