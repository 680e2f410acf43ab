"""Finds out, as each speech ends, whether it failed or was empty."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from livekit.agents import SpeechCreatedEvent, StopResponse, llm
from livekit.agents.voice import SpeechHandle, agent_activity, generation
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.generation import _LLMGenerationData

from ...aio.waiting import Task
from ...patching import Original, Patch, Slot
from ..filters import overrides
from ..stall import EMPTY_REPLY, Cause
from . import causes
from .causes import Culprit
from .clock import Clock
from .due import Lost


@dataclass
class _Reply:
    clock: Clock
    has_begun: bool
    """False until a realtime model takes the request up. 1.6.4 keeps no error if it never does."""
    error: BaseException | None = None
    """The latest that a realtime model has reported meanwhile."""
    nodes: list[tuple[Cause, Task]] = field(default_factory=list)
    """Those of its latest step. A draft's may have ended long before the speech does."""
    generated: _LLMGenerationData | None = None


_reply = Slot[_Reply]("reply")


def follow(event: SpeechCreatedEvent, clock: Clock) -> None:
    _reply.set(event.speech_handle, _Reply(clock, has_begun=event.source == "say"))


def note_realtime_error(speech: SpeechHandle | None, error: BaseException) -> None:
    if reply := _reply.get(speech):
        reply.error = error


def _note_generation(self: AgentActivity, *, speech_handle: SpeechHandle, **_: object) -> None:
    if reply := _reply.get(speech_handle):
        reply.has_begun = True


def _follow_llm(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if reply := _reply.get(agent_activity._SpeechHandleContextVar.get(None)):
        reply.nodes, reply.generated = [("llm", result[0])], result[1]
    return result


def _note_tts_node(*_: object, **__: object) -> None:
    reply = _reply.get(agent_activity._SpeechHandleContextVar.get(None))
    if reply and (task := asyncio.current_task()):
        reply.nodes.append(("tts", task))


def _note_end(
    self: SpeechHandle, error: BaseException | None = None, *_: object, **__: object
) -> None:
    reply = _reply.get(self)
    _reply.clear(self)
    if reply is None or self.interrupted or not (activity := reply.clock.session._activity):
        return
    if failure := _failure(activity, self, reply, error):
        if failure.error != StopResponse.__name__:
            reply.clock.lose(Lost(failure, speech=self))
    elif _is_empty(activity, self, reply) and reply.clock.turn_is_unanswered():
        model = causes.model(activity)._replace(error=EMPTY_REPLY)
        # It may have been told to stay silent, as while it waits on hold.
        reply.clock.lose(Lost(model, speech=self, is_certain=False))
    elif reply.clock.lost and reply.clock.lost.speech:  # made good, if only by a silent tool
        reply.clock.lost = None


def _failure(
    activity: AgentActivity, speech: SpeechHandle, reply: _Reply, error: BaseException | None
) -> Culprit | None:
    is_realtime = activity.realtime_llm_session is not None
    own: list[tuple[Cause, Task]] = [("realtime", task) for task in speech._tasks if is_realtime]
    for cause, task in reply.nodes + own:
        if task.done() and not task.cancelled() and (raised := task.exception()):
            return causes.failure(activity, cause, raised)
    if not is_realtime:
        return None
    if not speech.chat_items and reply.clock.turn_is_unanswered():
        error = error or reply.error
    if not reply.has_begun:
        error = error or llm.RealtimeError("no reply began")
    return causes.failure(activity, "realtime", error) if error else None


def _is_empty(activity: AgentActivity, speech: SpeechHandle, reply: _Reply) -> bool:
    if reply.generated is None:
        return activity.realtime_llm_session is not None and not speech.chat_items
    if reply.generated.generated_text.strip() or reply.generated.generated_functions:
        return False
    return not overrides(activity.agent, "llm_node")


def plan(patch: Patch) -> None:
    patch.wrap(agent_activity, "perform_llm_inference", _follow_llm)
    patch.before(generation, "_tts_inference_task", _note_tts_node)
    patch.before(AgentActivity, "_realtime_generation_task", _note_generation)
    patch.before(SpeechHandle, "_mark_done", _note_end)
