"""Defect: when a provider is down, the caller sits in silence, and the line stays up even after the
session has closed on the error.

Guarantee: with `set_outage_plan`, they hear a holding phrase, get a second try and then an apology,
and are transferred or hung up on. Without a plan nothing changes. Affects: every supported release.
"""

from __future__ import annotations

from typing import Any

from livekit.agents import (
    AgentSession,
    AgentStateChangedEvent,
    CloseReason,
    ErrorEvent,
    SpeechCreatedEvent,
)
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity

from ...aio.waiting import now
from ...patching import Original, Patch
from ...session import lifecycle, outage_plan, silence
from ...session.call import Call
from ...session.state import call_of, state_of
from . import aside, second_try
from .responder import Responder


class _Following:
    responder: Responder | None = None
    latest_error: tuple[object, object] = None, None
    """With the session's agent before the application's handlers saw it."""


def _responder_of(session: object) -> Responder | None:
    responder = call.part(_Following).responder if (call := call_of(session)) else None
    return responder if responder and responder.plan else None


def _follow(call: Call) -> None:
    following = call.part(_Following)
    if state_of(call.session).part(outage_plan.Planned).plan:
        following.responder = following.responder or Responder(call)
        following.responder.prepare()
        silence.start(call).review()


def _on_agent_state(call: Call, event: AgentStateChangedEvent) -> None:
    if responder := _responder_of(call.session):
        responder.prepare(again=event.new_state == "speaking")


def _note_new_agent(self: AgentActivity, *_: object, **__: object) -> None:
    if responder := _responder_of(self._session):
        responder.prepare()


def _note_request(self: AgentActivity, *_: object, **options: Any) -> None:
    if responder := _responder_of(self._session):
        responder.second_try.note_request(options)


def _on_speech(call: Call, event: SpeechCreatedEvent) -> None:
    if event.source == "generate_reply" and (responder := _responder_of(call.session)):
        responder.second_try.note_reply(event)


def _on_error(call: Call, event: ErrorEvent) -> None:
    call.part(_Following).latest_error = id(event.error), id(call.session._agent)
    if responder := _responder_of(call.session):
        responder.provider_failed_at = now()


def _unless_rescued(
    original: Original, self: AgentSession[Any], error: object, *args: Any, **kwargs: Any
) -> Any:
    """A handler that has named another agent keeps the call."""
    if _responder_of(self) and (call := call_of(self)):
        seen, agent = call.part(_Following).latest_error
        if seen == id(error) and agent != id(self._agent):
            return None
    return original(self, error, *args, **kwargs)


async def _close(
    original: Original, self: AgentSession[Any], *args: Any, reason: CloseReason, **kwargs: Any
) -> Any:
    if (call := call_of(self)) and (responder := call.part(_Following).responder):
        with call.guard("following the outage plan"):
            await responder.end(has_failed=reason is CloseReason.ERROR and not call.closing)
        call.part(_Following).responder = None
    return await original(self, *args, reason=reason, **kwargs)


def plan(patch: Patch) -> None:
    patch.include(silence.plan)
    aside.plan(patch)
    patch.on_commit(lambda: outage_plan.followers.append(_follow))
    lifecycle.on_start(patch, _follow)
    lifecycle.on_event(patch, "agent_state_changed", _on_agent_state)
    lifecycle.on_event(patch, "speech_created", _on_speech)
    lifecycle.on_event(patch, "error", _on_error)
    lifecycle.around_close(patch, _close, innermost=False)
    patch.before(AgentActivity, "_resume_scheduling_task", _note_new_agent)
    patch.before(AgentActivity, "_generate_reply", _note_request)
    for method in ("wait_for_playout", "add_done_callback"):
        patch.before(SpeechHandle, method, second_try.note_awaited)
    patch.wrap(AgentSession, "_on_error", _unless_rescued)
