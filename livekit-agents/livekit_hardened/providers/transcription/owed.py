"""Which of the caller's audio may still lack a transcript, and so is replayed.

A final transcript with timestamps settles the audio up to its last word. One without says only
that some of what came before is done. While that is in doubt the audio is kept, and so is the
text, for `Repeats` to cut from the next connection's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...aio.waiting import now
from . import limits
from .replay_buffer import ROUNDING, Span


@dataclass(eq=False)
class Utterance:
    """As the session's VAD heard it or, where there is none, as the provider reported it."""

    start: float
    tries: int  # the sounds since the last transcript, with a pause for a reply between them
    end: float = math.inf
    closed: float = math.inf  # where enough silence had followed to say that it was over
    resumed: float = math.inf  # where the next one began
    waiting_since: float = math.inf  # the loop time since which a final transcript is awaited
    flushed_at: float = math.inf
    is_cut_off: bool = False
    is_answered: bool = False  # by a transcript without timestamps that answers no other
    was_late: bool = False

    def could_end_with(self, final: float) -> bool:
        """Whether a transcript that came at this position may have had its last words."""
        return final > self.start + ROUNDING and final >= self.end - limits.SPEECH_TAIL


class Owed:
    def __init__(self, timeout: float) -> None:
        self.utterances: list[Utterance] = []
        self.has_vad = False
        self.settled = 0.0  # no audio before this position is replayed
        self.read = 0.0  # the furthest that a serving connection has read
        self.replayed_until = 0.0
        self.last_final = -math.inf
        self.interim_from = math.inf  # where words may begin that have only an interim transcript
        self._timeout = timeout
        self._untimed: list[tuple[float, str]] = []  # final transcripts, and where each came
        self._unpaired = self._last_end = -math.inf
        self._tries = 0

    @property
    def current(self) -> Utterance | None:
        return next((u for u in self.utterances[-1:] if u.closed == math.inf), None)

    @property
    def has_interim_words(self) -> bool:
        return self.interim_from < math.inf

    @property
    def awaits_final(self) -> bool:
        return any(u.waiting_since < math.inf for u in self.utterances[-1:])

    @property
    def reported_text(self) -> str:
        """What has been passed on already, of audio that may be replayed."""
        return " ".join(text for _, text in self._untimed)

    def begin(self, start: float, *, is_over_agent: bool = False) -> Utterance:
        if current := self.current:
            return current
        self._settle_if_all_answered(start if self.has_vad else start - limits.LOOK_BACK)
        if (pause := start - self._last_end) >= limits.NOISE * self._timeout or not self._tries:
            self._tries = 1
        elif pause > limits.SHORT_PAUSE and not is_over_agent:
            self._tries += 1
        for last in self.utterances[-1:]:
            last.resumed = start
            if last.is_cut_off and start < last.closed + limits.SHORT_PAUSE:
                start = self.utterances.pop().start
        self.utterances.append(Utterance(start, self._tries))
        return self.utterances[-1]

    def end(self, utterance: Utterance, end: float, closed: float, *, is_due: bool = True) -> None:
        utterance.end, utterance.closed, self._last_end = end, closed, end
        if utterance.could_end_with(self._unpaired):  # the STT was quicker than the VAD
            utterance.is_answered, self._unpaired = True, -math.inf
        if is_due and (self.has_interim_words or not utterance.could_end_with(self.last_final)):
            utterance.waiting_since = now()

    def note_final(self, text: str, place: Span | None, read: float) -> None:
        """`place` is where its timestamps put it, and `read` how far its connection had read."""
        self.last_final, self.interim_from, self._tries = read, math.inf, int(bool(self.current))
        for utterance in self.utterances:
            if utterance.start <= read:
                utterance.waiting_since = math.inf
        if place and self._is_plausible(place, read):
            self.settle(min(place[1], read))
        elif self.has_vad or self.utterances:
            self._note_untimed(text, read)
        else:
            self.settle(read)

    def has_answered(self, until: float) -> bool:
        asked = (u for u in self.utterances if u.closed <= until)
        return all(u.is_answered or u.could_end_with(self.settled) for u in asked)

    def may_be_coughs(self, last: Utterance) -> bool:
        """Only short sounds, and not the repeated tries of a caller who hears silence."""
        sounds = (u for u in self.utterances if u.end <= last.end)
        is_short = all(u.end - max(u.start, self.last_final) <= limits.SHORT_SOUND for u in sounds)
        return is_short and not self.has_interim_words and last.tries < limits.TRIES

    def settle(self, position: float) -> None:
        self.settled = max(self.settled, position)
        self._forget_before(self.settled)

    def spans(self, end: float) -> list[Span]:
        """What to replay, in order, of the audio up to `end`."""
        self._settle_if_all_answered(end)
        lead = limits.SPEECH_LEAD if self.has_vad else limits.LOOK_BACK
        recent = min(self.read - limits.LOOK_BACK, self.interim_from)
        if not self.has_vad and self.read - self.last_final < self._timeout:
            recent = self.settled  # the caller may have gone on before that transcript came
        spans = [(recent, end)]
        for u in self.utterances:
            # The caller may have gone on while the VAD was not listening.
            is_unknown = u.is_cut_off and not u.could_end_with(self.last_final)
            spans.append((u.start - lead, min(u.resumed if is_unknown else u.closed, end)))
        merged: list[Span] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1] + limits.SPEECH_LEAD:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            elif stop > self.settled:
                merged.append((max(start, self.settled), stop))
        return merged

    def tidy(self, oldest: float) -> float:
        """Forget what is over, or before `oldest`. Returns where the audio worth keeping begins."""
        recent = self.read - limits.LOOK_BACK
        self._settle_if_all_answered(recent)
        self._forget_before(oldest)
        if self.has_vad:
            starts = [utterance.start - limits.SPEECH_LEAD for utterance in self.utterances[:1]]
            return max(self.settled, min(recent, self.interim_from, *starts))
        if not self.has_interim_words:
            noise = self.read - limits.NOISE * self._timeout
            self.utterances = [
                u for u in self.utterances if u.start > noise or u.waiting_since < math.inf
            ]
        return self.settled  # any of the rest may be speech

    def _note_untimed(self, text: str, read: float) -> None:
        """It answers the oldest utterance that it can. An STT is at most a timeout behind."""
        self._untimed.append((read, text))
        behind = read - self._timeout
        for u in self.utterances:
            is_recent = max(u.closed, self.replayed_until) >= behind
            if is_recent and u.could_end_with(read) and not u.is_answered:
                u.is_answered = True
                break
        else:
            self._unpaired = read
        has_spoken_since = all(u.closed >= behind for u in self.utterances[-1:])
        if self.replayed_until < behind and has_spoken_since:
            self.settle(behind)

    def _is_plausible(self, place: Span, read: float) -> bool:
        """A plugin that reconnects unseen starts its timestamps again from zero."""
        start, end = place
        is_speech = (u.start - limits.SPEECH_LEAD <= start <= u.closed for u in self.utterances)
        is_new = self.settled < end <= read + limits.SPEECH_TAIL
        return is_new and (not self.has_vad or any(is_speech))

    def _settle_if_all_answered(self, quiet_until: float) -> None:
        if self._untimed and not self.has_interim_words:
            position = self._untimed[-1][0]
            if position <= quiet_until + ROUNDING and all(u.is_answered for u in self.utterances):
                self.utterances.clear()
                self.settle(position)

    def _forget_before(self, position: float) -> None:
        self.utterances = [u for u in self.utterances if u.closed > position]
        self._untimed = [final for final in self._untimed if final[0] > position]
