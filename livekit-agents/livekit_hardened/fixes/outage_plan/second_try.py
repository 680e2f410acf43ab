"""Asks once more for a reply that failed or was empty."""

from __future__ import annotations

import asyncio
import contextvars
from typing import Any, NamedTuple

from livekit.agents import SpeechCreatedEvent
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity

from ...patching import Slot
from ...providers.repeatable import may_race
from ...session.call import Call
from ...session.filters import overrides
from ...session.silence import causes, owed
from ...session.silence.due import Lost


class _Request(NamedTuple):
    """It is repeated as it was made, with whatever a hook has masked, added or forbidden."""

    activity: AgentActivity
    options: dict[str, Any]
    context: contextvars.Context
    inputs: list[object]


_request = Slot[_Request]("request")
# Each may be a mask or a gate, which the application may have lifted as the first try ended.
_NODES = ("llm_node", "tts_node", "transcription_node", "realtime_audio_output_node")


class SecondTry:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._options: dict[str, Any] = {}
        self._latest: SpeechHandle | None = None

    def note_request(self, options: dict[str, Any]) -> None:
        chat_ctx = options.get("chat_ctx")  # the application may go on to change it
        self._options = options | {"chat_ctx": chat_ctx.copy()} if chat_ctx else options

    def note_reply(self, event: SpeechCreatedEvent) -> None:
        """A realtime model's own reply comes with no request."""
        options, self._options = self._options, {}
        if event.user_initiated:
            self._give_way()
        is_a_tools = asyncio.current_task() in causes.running_tools(self._call)
        if (activity := self._call.session._activity) and not is_a_tools:
            request = _Request(activity, options, contextvars.copy_context(), _inputs(activity))
            _request.set(event.speech_handle, request)

    def make(self, lost: Lost) -> bool:
        """False if it may not be made, or the call has moved on."""
        if (speech := lost.speech) is None or lost.culprit.cause == "node":  # which may be a gate
            return False
        request = _request.get(speech)
        _request.clear(speech)
        if request is None or (activity := request.activity) is not self._call.session._activity:
            return False
        is_leaving = activity.scheduling_paused or activity._new_turns_blocked
        if is_leaving or owed.is_replying(activity) or owed.turn_detection(activity):
            return False
        has_run_a_tool = any(item.type == "function_call" for item in speech.chat_items)
        if has_run_a_tool or speech.num_steps > 1 or request.inputs != _inputs(activity):
            return False
        has_own_node = any(overrides(activity.agent, node) for node in _NODES)
        may_be_gated = has_own_node or (_is_prompted(speech) and activity.tools)
        if may_be_gated or not has_repeatable_model(activity):
            return False

        options: dict[str, Any] = request.options | {"schedule_speech": True}
        message = options.pop("user_message", None)  # which is in the history by now
        if message and (chat_ctx := options.get("chat_ctx")):
            chat_ctx.insert(message)
        self._latest = request.context.run(activity._generate_reply, **options)
        _request.clear(self._latest)
        return True

    def is_lone_failure(self, lost: Lost) -> bool:
        """A reply that the application asked for has failed, and nobody has been asked since."""
        speech = lost.speech
        return speech is not None and speech is not self._latest and _is_prompted(speech)

    def _give_way(self) -> None:
        """The application may ask again too, and then both replies could call the same tool."""
        speech, self._latest = self._latest, None
        is_under_way = self._call.session.agent_state == "speaking"
        if speech and not (is_under_way or speech.chat_items or causes.running_tools(self._call)):
            speech.interrupt(force=True)


def note_awaited(self: SpeechHandle, *_: object, **__: object) -> None:
    """Whoever is told of its end goes on, and may lift a mask or a gate of their own."""
    if _request.get(self):
        _request.clear(self)


def _is_prompted(speech: SpeechHandle) -> bool:
    """By the application, and not by the caller's voice."""
    return speech.input_details.modality != "audio"


def _inputs(activity: AgentActivity) -> list[object]:
    """An update replaces one of these, and may end a mask or a gate that the request was under."""
    return [activity.agent.instructions, activity.agent._chat_ctx, *activity.tools]


def has_repeatable_model(activity: AgentActivity) -> bool:
    return may_race(None, activity.llm, activity.tools)
