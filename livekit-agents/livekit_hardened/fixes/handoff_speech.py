"""Defect: what the caller says to an agent that `update_agent` is replacing vanishes.

Guarantee: the words are in `session.history`, unless the application might have masked or refused
them. They go nowhere else, and start no turn. Affects: every supported release.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from livekit.agents import Agent, AgentSession, llm, utils
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import _EndOfTurnInfo

from ..patching import Patch, Slot
from ..session.filters import application_handles, overrides

_FILTERS = ("stt_node", "on_user_turn_completed")

_may_keep = Slot[bool]("may_keep_words")
"""On an activity, from the first `update_agent` that asks it to leave."""


def _hears_unfiltered(agent: Agent, leaving: AgentActivity) -> bool:
    """Another STT may be a filter too: providers can redact."""
    stt = agent.stt if utils.is_given(agent.stt) else leaving.session.stt
    return stt is leaving.stt and not any(overrides(agent, name) for name in _FILTERS)


def _note_handoff(self: AgentSession[Any], agent: Agent, *_: Any, **__: Any) -> None:
    if (leaving := self._activity) is None:
        return
    if (so_far := _may_keep.get(leaving)) is None:
        # After `drain()` the caller may be talking to somebody else.
        so_far = not leaving.scheduling_paused and _hears_unfiltered(leaving.agent, leaving)
    _may_keep.set(leaving, False)  # should the next line raise
    _may_keep.set(leaving, so_far and _hears_unfiltered(agent, leaving))


def _keep(activity: AgentActivity, words: str) -> None:
    session = activity.session
    handoff = session._update_activity_atask
    is_leaving = activity._new_turns_blocked and handoff is not None and not handoff.done()
    # In a close upstream keeps them itself, and a realtime model keeps its own.
    are_lost = is_leaving and not session._closing and isinstance(activity.llm, llm.LLM)
    # A handler may edit each message as it is added, and would not be called for ours.
    may_keep = _may_keep.get(activity) and not application_handles(
        session, "conversation_item_added"
    )
    if words and are_lost and may_keep:
        # With no event, which upstream would pass on to the room and to the STT.
        session.history.insert(llm.ChatMessage(role="user", content=[words]))


def _keep_turn(self: AgentActivity, info: _EndOfTurnInfo, *_: Any, **__: Any) -> None:
    _keep(self, info.new_transcript)


def _keep_unfinished_turn(self: AgentActivity, *_: Any, **__: Any) -> Iterator[None]:
    """One that had not ended when the agent stopped listening."""
    recognition = self._audio_recognition
    yield
    if recognition is not None and recognition._turn_detection_mode != "manual":
        _keep(self, recognition._audio_transcript)


def plan(patch: Patch) -> None:
    patch.uses(AgentActivity, "on_end_of_turn", "_new_turns_blocked", "_closing")
    patch.before(AgentSession, "update_agent", _note_handoff)
    patch.before(AgentActivity, "on_end_of_turn", _keep_turn)
    patch.around(AgentActivity, "_close_session", _keep_unfinished_turn)
