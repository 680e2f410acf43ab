"""When the serving STT is late, in loop time. It only answers; `stt_stream` acts."""

from __future__ import annotations

import asyncio
import math

from livekit.agents.stt.fallback_adapter import FallbackAdapter

from ...providers.hedging import hedge_delay
from . import stt_limits as limits
from .stt_caller import Caller, Unanswered
from .stt_leg import Leg


class Patience:
    def __init__(self, adapter: FallbackAdapter, caller: Caller) -> None:
        timeout, delay = adapter._attempt_timeout, hedge_delay(adapter)
        self.timeout = timeout if timeout > 0 else math.inf
        self.delay = self.timeout if delay is None else delay
        self._is_delay_set = delay is not None
        self._caller, self._clock = caller, asyncio.get_running_loop().time

    def now(self) -> float:
        """A timer may fire this much early."""
        return self._clock() + 1e-6

    def due(self, utterance: Unanswered) -> float:
        """A provider that is giving interim transcripts is at work."""
        caller = self._caller
        since = max(utterance.since, caller.last_words_at)
        if caller.tape.input_ended and not self._is_delay_set:
            since = max(since, caller.plays_until)
        return since + self.delay

    def overdue(self) -> list[Unanswered]:
        """The utterances to ask a rival about."""
        now, caller = self.now(), self._caller
        overdue = [utterance for utterance in caller.unanswered if self.due(utterance) <= now]
        return overdue if overdue and caller.can_replay_from(overdue[-1].span[0]) else []

    def stalls_at(self, leg: Leg) -> float:
        """Not after a short hedge delay, since it reads nothing while it connects."""
        return leg.stalled_since() + max(self.timeout, self.delay)

    def is_stalled(self, leg: Leg) -> bool:
        return self.now() >= self.stalls_at(leg)

    def has_left_work_undone(self, leg: Leg) -> bool:
        return leg.stalled_since() < math.inf or self._caller.owed.has_unfinished_words

    def gives_up_at(self, leg: Leg) -> float:
        """On one that does not read, or that stays open once its input has ended."""
        caller, since = self._caller, leg.stalled_since()
        if caller.tape.input_ended and since == math.inf:
            since = max(caller.last_words_at, leg.read_at, caller.plays_until)
        may_owe_words = (
            self.has_left_work_undone(leg) or caller.unanswered or caller.owed.has_reported_speech
        )
        return since + self.timeout * (limits.GIVE_UP if may_owe_words else limits.LAST_WORDS)

    def next_look(self, leg: Leg) -> float:
        """At least once a timeout, since a stall can begin with any frame, unannounced."""
        now = self.now()
        times = [self.stalls_at(leg), self.gives_up_at(leg)]
        times += map(self.due, self._caller.unanswered)
        return min([now + self.timeout, *(when for when in times if when > now)])
