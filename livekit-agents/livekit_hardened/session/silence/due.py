"""What a session owes its caller, and what holds it up. `Clock` adds how long that has lasted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from livekit.agents import AgentSession
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import AgentActivity

from ...aio.waiting import Task, now
from ...runtime.logs import guard
from ..playout import playout_of
from . import causes, owed
from .causes import Culprit


@dataclass
class Lost:
    """A reply is still owed, though nothing is running."""

    culprit: Culprit
    speech: SpeechHandle | None = None
    is_certain: bool = True
    """Otherwise the sound may have been noise, or the silence may be meant."""
    at: float = field(default_factory=now)

    @property
    def may_be_noise(self) -> bool:
        return self.culprit.cause == "stt" and not self.is_certain


class Due:
    def __init__(self, session: AgentSession[Any]) -> None:
        self.session = session
        self.handoffs: list[Task] = []
        self.server_owes: AgentActivity | None = None
        """Its realtime model should reply unasked, so nothing is running."""
        self.reply_has_begun = False
        """Since the realtime model last said that the caller had begun."""
        self.lost: Lost | None = None

    def _is_owed(self) -> bool:
        activity = self.session._activity
        is_due = self.lost or self._is_handing_off()
        if not is_due and activity is not None:
            is_due = (
                owed.is_replying(activity)
                or owed.turn_detection(activity) is not None
                or self.server_owes is activity
            )
        return bool(is_due) and owed.may_speak(self.session)

    def _is_handing_off(self) -> bool:
        # Without the lock, a handoff only waits for `on_enter`.
        return bool(self.handoffs) and self.session._activity_lock.locked()

    def _is_deliberate(self) -> bool:
        """Nobody is there yet, the caller is being given time to go on, or the reply is paused."""
        activity, output = self.session._activity, self.session.output.audio
        if owed.caller_is_absent(self.session):
            return True
        if activity is None or output is None or owed.turn_hook(activity):
            return False
        paused = playout_of(output).paused_at is not None and activity._current_speech is not None
        if not paused and (owed.is_replying(activity) or not owed.turn_detection(activity)):
            return False
        return not self._is_handing_off() and causes.in_turn_detector(activity) is None

    def _is_certain(self) -> bool:
        activity = self.session._activity
        if activity is None or owed.has_speech(activity):
            return True
        if self.lost is not None:
            return self.lost.is_certain
        return not owed.greeting_hook(activity)  # `on_enter` may let the caller speak first

    def culprit(self) -> Culprit:
        with guard("naming a stall"):
            handoffs = self.handoffs if self._is_handing_off() else []
            if culprit := causes.find(self.session, handoffs):
                return culprit
            if self.lost:
                return self.lost.culprit
            if self.server_owes:
                return causes.realtime_model(self.server_owes)
        return causes.UNKNOWN
