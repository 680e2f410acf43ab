"""Which TTS requests speak a session's reply, and telling it that its adapter broke off.

To raise, as a lone TTS does, would also stop the LLM and lose the reply's tool calls, where stock's
adapter lets both go on. So the stream ends quietly, and the message is marked as interrupted.
"""

from __future__ import annotations

import asyncio
import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from livekit.agents import AgentSession, llm
from livekit.agents.voice import agent_activity

from ..aio.waiting import Task, now
from ..patching import Original, Patch, Slot, upstream_is_at_least
from ..session import playout
from ..session.call import Call, current_claim
from ..session.tasks import Claim, Role
from .attempt import current_attempt


@dataclass
class Reply:
    """One run of a session's `tts_node`."""

    claim: Claim[Call] | None
    uses_adapter: bool = False
    cut_by: BaseException | None = None
    is_over: bool = False


_reply: ContextVar[Reply | None] = ContextVar("reply", default=None)
_is_cut = Slot[bool]("cut")  # on a speech, until its message is added


def is_in_reply() -> bool:
    """Then audio is for a listener. Elsewhere it may be for a file, which a repeat would spoil."""
    return (reply := _reply.get()) is not None and not reply.is_over


def has_audio_until() -> float:
    """Until when the reply's listener would notice no pause, since earlier audio is to play."""
    claim = reply.claim if (reply := _reply.get()) else None
    if (output := claim.call.session.output.audio if claim else None) is None:
        return -math.inf
    heard = playout.playout_of(output)
    return now() if heard.is_waiting else heard.audible_until()


def join_reply() -> Reply | None:
    """The reply that an adapter's stream is speaking, if it is a session's and no adapter's."""
    if (reply := _reply.get()) is None or reply.is_over or current_attempt():
        return None
    reply.uses_adapter = True
    if reply.claim and not current_claim() and (task := asyncio.current_task()):
        # A `StreamAdapter` lies between them, and the session must still own the probes.
        reply.claim.call.tasks.adopt(task, Role.SPEECH, "TTS request")
    return reply


def _perform_tts_inference(original: Original, *args: Any, **kwargs: Any) -> Any:
    def note_end(task: Task) -> None:
        reply.is_over = True
        if task.cancelled() or not (reply.uses_adapter and speech):
            return
        if error := task.exception() or reply.cut_by:
            _is_cut.set(speech, True)
            if upstream_is_at_least("1.8.6"):  # which then keeps only the words that were heard
                data.error = error

    speech = agent_activity._SpeechHandleContextVar.get(None)
    token = _reply.set(reply := Reply(current_claim()))
    try:
        task, data = original(*args, **kwargs)
    finally:
        _reply.reset(token)
    task.add_done_callback(note_end)
    return task, data


def _mark_message(self: object, message: llm.ChatMessage, *_: object, **__: object) -> None:
    speech = agent_activity._SpeechHandleContextVar.get(None)
    if _is_cut.get(speech) and message.role == "assistant":
        _is_cut.clear(speech)
        message.interrupted = True


def plan(patch: Patch) -> None:
    patch.include(playout.plan)
    patch.wrap(agent_activity, "perform_tts_inference", _perform_tts_inference)
    patch.before(AgentSession, "_conversation_item_added", _mark_message)
