"""What an adapter's stream knows of its caller: the audio, and the words that are late.

It lasts as long as the stream, which upstream may run again after every provider has failed.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple

from livekit.agents import vad
from livekit.agents.stt import SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper

from ...patching import log_own_error
from ...providers.hedging import hedge_delay
from ...settings import logger
from . import stt_limits as limits
from .stt_leg import Leg, needs_flush
from .stt_owed import Owed
from .stt_repeats import text_of, words_of
from .stt_replay import ROUNDING, Span, Tape, length_of

_Type = SpeechEventType
_INTERIM = (_Type.INTERIM_TRANSCRIPT, _Type.PREFLIGHT_TRANSCRIPT)


class Unanswered(NamedTuple):
    """An utterance that has ended, and that no final transcript has followed."""

    span: Span
    since: float
    """The loop time. Infinite until the session sends the flush that the provider waits for."""


class Caller:
    def __init__(self, outer: FallbackRecognizeStream) -> None:
        self._outer = outer
        self._clock = asyncio.get_running_loop().time
        self.tape, self.owed = Tape(), Owed(outer._fallback_adapter._attempt_timeout)
        self.unanswered: list[Unanswered] = []
        self.last_words_at = -math.inf
        """The loop time of the latest transcript, interim or final, or of the end of the input."""
        self.plays_until = self._clock()
        """The loop time at which the audio so far would have been played, as of the last look."""
        self.on_utterance: Callable[[], None] | None = None
        self._has_overflowed = False
        self._read = 0.0  # the furthest that any provider has read
        self._flushed = -math.inf
        self._resumed: float | None = None  # the start of an utterance that went on after a pause
        self._paced = 0.0  # how much of the tape `plays_until` covers

    def note_voice(self, is_speaking: bool, event: vad.VADEvent | None) -> None:
        now = self.tape.end + length_of(self._outer._input_ch._queue)
        silence = event.silence_duration if event and not is_speaking else 0.0
        if event is not None:  # at an end too, since the stream may have opened in mid-utterance
            self.owed.voice_began(now - silence - event.speech_duration)
        if is_speaking:
            self._resume_after_short_pause(now)
        elif self.owed.caller_is_speaking:
            span = self.owed.voice_ended(now - silence, now)
            if span and self._resumed is not None:
                span = self._resumed, now
            self._resumed = None
            if event is not None or self.tape.input_ended:
                self._expect(span)
            elif span:  # a mute gives the provider no silence to end on, so wait for the VAD
                self._resumed = span[0]
            if self.on_utterance:
                self.on_utterance()

    def _resume_after_short_pause(self, now: float) -> None:
        """The provider may have heard no end, so it owes nothing until the caller stops again."""
        self._resumed = None
        if self.unanswered:
            start, end = self.unanswered[-1].span
            delay = hedge_delay(self._outer._fallback_adapter)
            if now - end < min(limits.SHORT_PAUSE, math.inf if delay is None else delay):
                self._resumed = start
                self.unanswered.pop()

    def note_event(self, leg: Leg, event: SpeechEvent) -> bool:
        """Any but a final transcript with words. Returns whether an utterance has ended."""
        now, before = self.tape.end, len(self.unanswered)
        if event.type in _INTERIM and text_of(event):
            self.last_words_at = self._clock()
            self.owed.provider_heard(leg.read_until(), now, words=True)
        elif event.type == _Type.START_OF_SPEECH:
            self.owed.provider_heard(leg.read_until(), now, words=False)
        elif event.type == _Type.END_OF_SPEECH:
            span = self.owed.provider_heard_the_end(now)
            # A stream adapter's reports come from a VAD of its own.
            if isinstance(leg.stream, StreamAdapterWrapper) and not self.owed.hears_voice:
                self._expect(span)
        return len(self.unanswered) != before

    def note_final(self, leg: Leg, text: str, place: Span | None) -> None:
        self.owed.note_final(words_of(text), place, leg.read_until(), self.tape.end)
        self.unanswered.clear()
        self._resumed = None
        self.last_words_at = self._clock()

    def note_flush(self) -> None:
        self._flushed, now = self.tape.end, self._clock()
        self.unanswered = [Unanswered(span, min(since, now)) for span, since in self.unanswered]

    def note_reading(self, leg: Leg) -> None:
        self._read = max(self._read, leg.read_until())

    def note_pace(self) -> None:
        """A recording may be pushed at once, to a server that works no faster than it plays."""
        added, self._paced = self.tape.end - self._paced, self.tape.end
        self.plays_until = max(self.plays_until + added, self._clock())

    def note_end_of_input(self) -> None:
        self.note_pace()
        self.last_words_at = self._clock()
        owed, tape = self.owed, self.tape
        if owed.caller_is_speaking:
            self.note_voice(False, None)
        elif not owed.hears_voice:
            self._expect((owed.settled, tape.end))

    def forget_silence(self, ended_by: float) -> None:
        """While the agent cannot be interrupted, the VAD hears the caller and the STT gets zeros.

        Looking at the audio costs time, so it is left until an utterance has gone unanswered.
        """
        self.unanswered = [u for u in self.unanswered if u.since > ended_by or self._has_sound(u)]

    def _has_sound(self, utterance: Unanswered) -> bool:
        start, end = utterance.span
        return self.tape.has_sound(max(start - limits.SPEECH_TAIL, self.owed.settled), end)

    def wait_afresh(self) -> None:
        """Another provider is serving now, and has only just been given the audio."""
        self.unanswered = [self._from_now(span) for span, _ in self.unanswered]
        self.owed.note_resent(self.tape.end)

    def owed_spans(self, look_back: float = 0.0) -> list[Span]:
        try:
            return self.owed.spans(self._read, self.tape.end, look_back=look_back)
        except Exception:
            log_own_error("choosing the audio to replay")
            return [(self._read, self.tape.end)]

    def can_replay_from(self, position: float) -> bool:
        """A rival that had only the end of the audio would replace all of its words."""
        return max(position, self.owed.settled) >= self.tape.start - ROUNDING

    def tidy(self, slowest: Leg) -> None:
        self.note_pace()
        tape, read = self.tape, slowest.read_until()
        is_full = tape.end - tape.start > limits.REPLAY_LIMIT - limits.LOOK_BACK
        if is_full and read < tape.start - ROUNDING and not self._has_overflowed:
            self._has_overflowed = True
            logger.warning(
                "more than %g s of audio is waiting for an STT; a failover loses the oldest",
                limits.REPLAY_LIMIT,
            )
        reports_words = slowest.provider.capabilities.interim_results
        tape.drop_before(self.owed.tidy(tape.start, read, tape.end, reports_words=reports_words))
        self.unanswered = [late for late in self.unanswered if late.span[1] > tape.start]

    def _expect(self, span: Span | None) -> None:
        if span:
            self.unanswered.append(self._from_now(span))

    def _from_now(self, span: Span) -> Unanswered:
        is_held = needs_flush(self._outer) and self._flushed <= span[0]
        return Unanswered(span, math.inf if is_held else self._clock())
