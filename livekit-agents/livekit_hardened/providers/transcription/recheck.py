"""A transcript without timestamps may have been only the first part of an utterance.

If its connection then breaks, the next one hears that utterance again. Most often nothing was
missing, so only words that are seen to follow the reported ones are passed on.
"""

from __future__ import annotations

import re

from livekit.agents.stt import SpeechEvent, SpeechEventType

from .repeats import Repeats, text_of


class Recheck:
    def __init__(self, reported: str) -> None:
        self._repeats = Repeats(reported)
        self._ends_in_a_number = bool(re.search(r"\d\W*$", reported))
        self._start: list[SpeechEvent] = []  # it would interrupt the reply
        self._has_answered = self.is_over = False

    def sift(self, event: SpeechEvent, *, has_caller_gone_on: bool) -> list[SpeechEvent]:
        """What to report in its place."""
        if event.type == SpeechEventType.START_OF_SPEECH:
            self._start = [event]
        elif event.type == SpeechEventType.END_OF_SPEECH:
            self._start = []
        elif has_caller_gone_on and self._has_answered:
            self.is_over = True
            return [*self._start, event]
        elif event.type == SpeechEventType.FINAL_TRANSCRIPT and text_of(event):
            rest, self._has_answered = self._repeats.remove(event), True
            if rest and not (self._repeats.expects_more or self._may_be_a_unit(text_of(rest))):
                self.is_over = True
                return [*self._start, rest]
        return []

    def _may_be_a_unit(self, rest: str) -> bool:
        """One provider's "$25" is another's "25 dollars"."""
        return self._ends_in_a_number and not re.search(r"[\d\s]", rest)
