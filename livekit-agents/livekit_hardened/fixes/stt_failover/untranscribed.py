"""Which of the caller's audio may still lack a transcript, and so is replayed.

A final transcript with timestamps settles the audio up to its last word. One without says only
that some of what came before is done. While that is in doubt the audio is kept, and so is the
text, for `Repeats` to cut from the next provider's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import limits
from .replay_buffer import ROUNDING, Span


@dataclass(eq=False)
class Utterance:
    """As the session's VAD heard it or, where there is none, as the provider reported it."""

    start: float
    end: float = math.inf
    closed: float = math.inf
    """Where enough silence had followed to say that it was over."""
    resumed: float = math.inf
    """Where the next one began."""
    waiting_since: float = math.inf
    """The loop time since which its final transcript has been awaited."""
    flushed_at: float = math.inf
    is_cut_off: bool = False
    is_over_agent: bool = False

    def could_end_with(self, final: float) -> bool:
        """Whether a transcript that came at this position may have had its last words."""
        return final > self.start + ROUNDING and final >= self.end - limits.SPEECH_TAIL


@dataclass
class _UntimedFinal:
    position: float
    text: str
    is_spent: bool = False
    """It answered an utterance that is no longer kept."""


class Untranscribed:
    def __init__(self, timeout: float) -> None:
        self.utterances: list[Utterance] = []
        self.has_vad = False
        self.settled = 0.0
        """No audio before this position is replayed."""
        self.last_final = -math.inf
        self.interim_from = math.inf
        """Where the words may begin that have had an interim transcript and no final one."""
        self.replayed_until = 0.0
        self._timeout = timeout
        self._finals: list[_UntimedFinal] = []

    @property
    def current(self) -> Utterance | None:
        return next((u for u in self.utterances[-1:] if u.closed == math.inf), None)

    @property
    def reported_text(self) -> str:
        """What has been passed on already, of audio that may be replayed."""
        return " ".join(final.text for final in self._finals)

    def begin(self, start: float) -> Utterance:
        if self.current is None:
            self._settle_if_all_answered(start if self.has_vad else start - limits.LOOK_BACK)
            last = self.utterances[-1] if self.utterances else None
            if last and last.is_cut_off and start < last.closed + limits.SHORT_PAUSE:
                start = self.utterances.pop().start
            elif last:
                last.resumed = start
            self.utterances.append(Utterance(start))
        return self.utterances[-1]

    def note_final(self, text: str, place: Span | None, read: float) -> None:
        """`place` is where its timestamps put it, and `read` how far the provider had read."""
        self.last_final, self.interim_from = read, math.inf
        if place and self._is_plausible(place, read):
            self.settle(min(place[1], read))
        elif not (self.has_vad or self.utterances):
            self.settle(read)
        else:
            self._finals.append(_UntimedFinal(read, text))
            # A provider is at most a timeout behind, unless it is working through older speech.
            behind = read - self._timeout
            has_spoken_since = all(u.closed >= behind for u in self.utterances[-1:])
            if self.replayed_until < behind and has_spoken_since:
                self.settle(behind)

    def has_answered(self, until: float) -> bool:
        answers, asked = self._answers(), (u for u in self.utterances if u.closed <= until)
        return all(u in answers or u.could_end_with(self.settled) for u in asked)

    def settle(self, position: float) -> None:
        self.settled = max(self.settled, position)
        self._forget_before(self.settled)

    def spans(self, read: float, now: float) -> list[Span]:
        """What to replay, in order, after a provider that has read as far as `read`."""
        self._settle_if_all_answered(now)
        lead = limits.SPEECH_LEAD if self.has_vad else limits.LOOK_BACK
        spans = [(u.start - lead, min(self._reach(u), now)) for u in self.utterances]
        recent = min(read - limits.LOOK_BACK, self.interim_from)
        if not self.has_vad and read - self.last_final < self._timeout:
            recent = self.settled  # the caller may have gone on before that transcript came
        merged: list[Span] = []
        for start, end in sorted([*spans, (recent, now)]):
            if merged and start <= merged[-1][1] + limits.SPEECH_LEAD:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            elif end > self.settled:
                merged.append((max(start, self.settled), end))
        return merged

    def tidy(self, oldest: float, read: float) -> float:
        """Forget what is over, or before `oldest`. Returns where the audio worth keeping begins."""
        self._settle_if_all_answered(read - limits.LOOK_BACK)
        self._forget_before(oldest)
        if not self.has_vad:  # then any of it may be speech
            if self.interim_from == math.inf:
                noise = read - limits.NOISE * self._timeout
                self.utterances = [
                    u for u in self.utterances if u.start > noise or u.waiting_since < math.inf
                ]
            return self.settled
        starts = [utterance.start - limits.SPEECH_LEAD for utterance in self.utterances[:1]]
        return max(self.settled, min(read - limits.LOOK_BACK, self.interim_from, *starts))

    def _reach(self, utterance: Utterance) -> float:
        """The caller may have gone on while the VAD was not listening."""
        is_unknown = utterance.is_cut_off and not utterance.could_end_with(self.last_final)
        return utterance.resumed if is_unknown else utterance.closed

    def _is_plausible(self, place: Span, read: float) -> bool:
        """A plugin that reconnects unseen starts its timestamps again from zero."""
        start, end = place
        is_speech = (u.start - limits.SPEECH_LEAD <= start <= u.closed for u in self.utterances)
        is_new = self.settled < end <= read + limits.SPEECH_TAIL
        return is_new and (not self.has_vad or any(is_speech))

    def _answers(self) -> dict[Utterance, _UntimedFinal]:
        """Pairs utterances, in order, with the first transcript that may have ended each."""
        answers = {}
        left = [final for final in self._finals if not final.is_spent]
        for utterance in self.utterances:
            latest = max(utterance.closed, self.replayed_until) + self._timeout
            for final in left:
                if final.position <= latest and utterance.could_end_with(final.position):
                    answers[utterance] = left.pop(left.index(final))
                    break
        return answers

    def _settle_if_all_answered(self, quiet_until: float) -> None:
        if not self._finals or self.interim_from < math.inf:
            return
        position = self._finals[-1].position
        if position <= quiet_until + ROUNDING and len(self._answers()) == len(self.utterances):
            self.utterances.clear()
            self.settle(position)

    def _forget_before(self, position: float) -> None:
        for utterance, final in self._answers().items():
            final.is_spent = utterance.closed <= position
        self.utterances = [u for u in self.utterances if u.closed > position]
        self._finals = [final for final in self._finals if final.position > position]
