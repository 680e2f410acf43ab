"""Which of the caller's audio is still owed a transcript.

A final transcript with timestamps settles the audio up to its last word. One without says only
that some of what came before is done. While that is in doubt the audio is kept, and so are the
words, for `Repeats` to remove from the next provider's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import stt_limits as limits
from .stt_replay import ROUNDING, Span


@dataclass
class _Utterance:
    """As the session's VAD heard it."""

    start: float
    end: float = math.inf
    closed: float = math.inf
    """Where the VAD had heard enough silence to say that it was over."""


@dataclass
class _Final:
    """A transcript without timestamps."""

    arrived: float
    words: list[str]
    spent: bool = False
    """It belongs to an utterance that is no longer kept."""


@dataclass
class _Report:
    """Speech that the provider has reported, and not yet given the final transcript of."""

    start: float
    latest: float
    has_words: bool = False
    is_over: bool = False


class Owed:
    def __init__(self, timeout: float) -> None:
        self.settled = 0.0
        """No audio before this position is owed."""
        self.hears_voice = False
        self._timeout = timeout
        self._utterances: list[_Utterance] = []
        self._finals: list[_Final] = []
        self._report: _Report | None = None
        self._last_final = -math.inf
        self._resent = 0.0

    @property
    def caller_is_speaking(self) -> bool:
        return bool(self._utterances) and self._utterances[-1].closed == math.inf

    @property
    def has_reported_speech(self) -> bool:
        return self._report is not None

    @property
    def has_unfinished_words(self) -> bool:
        return self._report is not None and self._report.has_words

    def reported_words(self) -> list[str]:
        """The words already passed on for audio that may be replayed."""
        return [word for final in self._finals for word in final.words]

    def voice_began(self, start: float) -> None:
        self.hears_voice = True
        if not self.caller_is_speaking:
            self._settle_if_all_answered(start)
            self._utterances.append(_Utterance(start))

    def voice_ended(self, end: float, now: float) -> Span | None:
        """The utterance, unless its transcript has come already."""
        utterance = self._utterances[-1]
        utterance.end, utterance.closed = end, now
        return None if _could_answer(self._last_final, utterance) else (utterance.start, now)

    def provider_heard(self, read: float, now: float, *, words: bool) -> None:
        if self._report is None:
            self._report = _Report(self._unreported_from(read), now)
        self._report.latest, self._report.is_over = now, False
        self._report.has_words |= words

    def provider_heard_the_end(self, now: float) -> Span | None:
        if self._report is None:
            return None
        self._report.latest, self._report.is_over = now, True
        return self._report.start, now

    def note_final(self, words: list[str], place: Span | None, read: float, now: float) -> None:
        report, self._report, self._last_final = self._report, None, now
        if place and self._is_plausible(place, read):
            self._settle(place[1])
        elif not self.hears_voice:
            # One that is recognized as a batch comes while the caller may have gone on.
            self._settle(min(report.latest, read) if report and report.is_over else read)
        else:
            self._finals += [_Final(now, words)] if words else []
            # A provider that answers is at most a timeout behind, unless all speech is older.
            is_behind = self._utterances and self._utterances[-1].closed < now - self._timeout
            if now - self._resent > self._timeout and not is_behind:
                self._settle(min(now - self._timeout, read))

    def note_resent(self, now: float) -> None:
        """A new connection has been given what is owed."""
        self._resent = now

    def spans(self, read: float, now: float, *, look_back: float = 0.0) -> list[Span]:
        """What to replay, in order, if the provider has read as far as `read`."""
        self._settle_if_all_answered(now)
        spans = [(u.start - limits.SPEECH_LEAD, min(u.closed, now)) for u in self._utterances]
        recent = self._unreported_from(read)
        if not self.hears_voice:
            recent = min(recent, read - look_back)
        if (report := self._report) and (report.has_words or not self.hears_voice):
            recent = min(recent, report.start)
        merged: list[Span] = []
        for start, end in sorted([*spans, (recent, now)]):
            start = max(start, self.settled)
            if merged and start <= merged[-1][1] + limits.SPEECH_LEAD:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            elif start <= end:
                merged.append((start, end))
        return merged

    def tidy(self, oldest: float, read: float, now: float, *, reports_words: bool) -> float:
        """Forget what is over, or before `oldest`. Returns where the audio worth keeping begins."""
        self._drop_before(oldest)
        self._settle_if_all_answered(now - limits.SPEECH_LEAD)
        report = self._report
        if report and not report.has_words and (report.is_over or reports_words):
            is_noise = now - report.latest > limits.NOISE * self._timeout
            self._report = None if is_noise else report
        if not self.hears_voice:  # any of it may be speech
            return self.settled
        starts = [utterance.start - limits.SPEECH_LEAD for utterance in self._utterances[:1]]
        starts += [report.start] if report and report.has_words else []
        return max(self.settled, min([read - limits.LOOK_BACK, *starts]))

    def _unreported_from(self, read: float) -> float:
        """Where speech may begin that neither the provider nor the VAD has reported yet."""
        if not self.hears_voice and read - self._last_final < self._timeout:
            return self.settled  # the caller may have gone on before that transcript came
        return read - limits.LOOK_BACK

    def _is_plausible(self, place: Span, read: float) -> bool:
        """A plugin that reconnects unseen starts its timestamps again from zero."""
        start, end = place
        if not self.settled < end <= read + limits.SPEECH_TAIL:
            return False
        return not self.hears_voice or any(
            u.start - limits.SPEECH_LEAD <= start <= u.closed for u in self._utterances
        )

    def _answers(self, finals: list[_Final]) -> list[_Final | None]:
        """For each utterance, the first transcript that may be the end of it and of no other."""
        answers: list[_Final | None] = []
        left = [final for final in finals if not final.spent]
        for utterance in self._utterances:
            latest = max(utterance.closed, self._resent) + self._timeout
            fitting = (f for f in left if f.arrived <= latest)
            answer = next((f for f in fitting if _could_answer(f.arrived, utterance)), None)
            left = [final for final in left if final is not answer]
            answers.append(answer)
        return answers

    def _settle_if_all_answered(self, quiet_until: float) -> None:
        finals = [final for final in self._finals if final.arrived <= quiet_until + ROUNDING]
        if finals and all(self._answers(finals)):
            self._utterances.clear()
            self._settle(finals[-1].arrived)

    def _settle(self, position: float) -> None:
        self.settled = max(self.settled, position)
        self._drop_before(self.settled)

    def _drop_before(self, position: float) -> None:
        for utterance, answer in zip(self._utterances, self._answers(self._finals), strict=True):
            if answer and utterance.closed <= position:
                answer.spent = True
        self._utterances = [u for u in self._utterances if u.closed > position]
        self._finals = [final for final in self._finals if final.arrived > position]


def _could_answer(arrived: float, utterance: _Utterance) -> bool:
    return arrived > utterance.start + ROUNDING and arrived >= utterance.end - limits.SPEECH_TAIL
