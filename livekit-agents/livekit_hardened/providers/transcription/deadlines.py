"""When a final transcript is late."""

from __future__ import annotations

import math

from livekit.agents.stt import RecognizeStream

from . import limits
from .connection import Connection
from .habits import needs_flush, turn_limit
from .owed import Owed, Utterance


class Deadlines:
    def __init__(
        self, outer: RecognizeStream, owed: Owed, timeout: float, set_delay: float | None
    ) -> None:
        self._outer, self._owed, self._timeout, self.set_delay = outer, owed, timeout, set_delay
        self.stt_ends_turns = self.has_just_lost = False
        self.last_progress = -math.inf
        """The loop time of the latest transcript, change of connection, or end of the input."""
        self.not_before = -math.inf
        self.may_pace = set_delay is None

    def is_paced(self, serving: Connection) -> bool:
        """Whether it is judged by what it usually needs. For a batch STT that varies too much."""
        is_call = self._owed.has_vad and not self._outer._input_ch.closed
        return is_call and self.may_pace and bool(serving.pace) and not serving.is_batch

    def delay(self, serving: Connection) -> float:
        if self.set_delay is not None:
            return self.set_delay
        if serving.pace and self.is_paced(serving):
            return serving.pace.delay(self._timeout)
        return self._timeout * (limits.AFTER_A_LOSS if self.has_just_lost else 1)

    def of_utterances(self, serving: Connection) -> dict[Utterance, float]:
        """The loop time at which each that awaits its final transcript is late."""
        waiting = [u for u in self._owed.utterances if u.waiting_since < math.inf]
        if not waiting:
            return {}
        limit, delay = turn_limit(serving.provider, self.stt_ends_turns), self.delay(serving)
        deadlines = {}
        for u in waiting:
            # The provider may have heard no end, if the caller soon went on. But a caller who
            # keeps saying "hello?" must not hold the turn of a deaf one open for ever.
            is_young = u.end - waiting[0].end < self._timeout
            pause = max(min(limits.SHORT_PAUSE, delay), limit if is_young else 0.0)
            if u.resumed - u.closed >= pause or u.was_late:
                # A delay that the user sets counts from the VAD's report, not from the last word.
                began = _last_word(u) if self.is_paced(serving) else u.waiting_since
                by_design = _last_word(u) + limit + min(delay, limits.FINAL_TAKES)
                deadlines[u] = max(by_design, self._since(u, began) + delay)
        return deadlines

    def waited(self, serving: Connection, moment: float) -> float:
        """For how long its answer to the latest utterance has been due."""
        for u in self._owed.utterances[-1:]:
            if u.waiting_since < math.inf:
                limit = turn_limit(serving.provider, self.stt_ends_turns)
                return max(0.0, moment - self._since(u, _last_word(u) + limit))
        return 0.0

    def _since(self, utterance: Utterance, began: float) -> float:
        flushed_at = utterance.flushed_at if needs_flush(self._outer) else began
        return max(began, flushed_at, self.last_progress, self.not_before)


def _last_word(utterance: Utterance) -> float:
    return utterance.waiting_since - (utterance.closed - utterance.end)
