"""Follows the caller and the serving provider, and says when a transcript is late."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from livekit.agents.stt import RecognizeStream, SpeechEvent, SpeechEventType
from livekit.agents.vad import VADEvent

from ...runtime.logs import logger
from . import limits
from .batch import is_batch
from .provider_stream import ProviderStream, needs_flush
from .repeats import text_of
from .replay_buffer import ROUNDING, ReplayBuffer, Span, length_of
from .turn_limit import turn_limit
from .untranscribed import Untranscribed, Utterance

_Type = SpeechEventType


class OutputDue:
    def __init__(self, outer: RecognizeStream, timeout: float, delay: float | None) -> None:
        self._outer, self._clock = outer, asyncio.get_running_loop().time
        self.timeout = timeout if timeout > 0 else math.inf
        self._set_delay = delay
        self.has_just_lost = False
        self.buffer, self.speech = ReplayBuffer(), Untranscribed(self.timeout)
        self.stt_ends_turns = False
        self.on_utterance_end: Callable[[], None] | None = None
        self.last_progress = -math.inf
        """The loop time of the latest transcript, change of provider, or end of the input."""
        self._serving: ProviderStream | None = None
        self._read = 0.0
        self._plays_until = self._clock()
        self._paced = 0.0  # how much of the audio `_plays_until` covers
        self._has_overflowed = False

    # What happens

    def vad_began(self, event: VADEvent, *, is_over_agent: bool) -> None:
        self.speech.has_vad = True
        self.speech.begin(self._position() - event.speech_duration).is_over_agent = is_over_agent

    def vad_ended(self, event: VADEvent | None, *, stt_ends_turns: bool) -> None:
        speech, now, self.stt_ends_turns = self.speech, self._position(), stt_ends_turns
        if event and event.speech_duration:
            speech.has_vad, end = True, now - event.silence_duration
            # The stream may have opened in mid-utterance.
            self._end(speech.begin(end - event.speech_duration), end, now)
        elif speech.has_vad and (cut := speech.current):
            # A mute or a restart of the VAD, which is no end that the provider can hear.
            cut.end, cut.closed, cut.is_cut_off = now, now, True
        else:
            return
        if self.on_utterance_end:
            self.on_utterance_end()

    def note_event(self, source: ProviderStream, event: SpeechEvent) -> bool:
        """Any but a final transcript. Returns whether it has made one due."""
        speech = self.speech
        if event.type in (_Type.INTERIM_TRANSCRIPT, _Type.PREFLIGHT_TRANSCRIPT) and text_of(event):
            self.last_progress = self._clock()
            if not self.has_interim_words:
                speech.interim_from = source.read_until() - limits.LOOK_BACK
        elif event.type == _Type.START_OF_SPEECH and not speech.has_vad:
            speech.begin(source.read_until() - 2 * ROUNDING)  # so before any transcript of it
        elif event.type == _Type.END_OF_SPEECH and not speech.has_vad and (ended := speech.current):
            ended.end = ended.closed = source.read_until()
            if is_batch(source.provider):  # whose reports come from a VAD of its own
                ended.waiting_since = self._clock()
                return True
        return False

    def note_final(self, text: str, place: Span | None, read: float) -> None:
        """Even an empty one is an answer."""
        self.last_progress = self._clock()
        for utterance in self.speech.utterances:
            if utterance.start <= read:
                utterance.waiting_since = math.inf
        self.speech.note_final(text, place, read)

    def note_flush(self) -> None:
        for utterance in self.speech.utterances:
            utterance.flushed_at = min(utterance.flushed_at, self._clock())

    def note_end_of_input(self) -> None:
        speech, end = self.speech, self.buffer.end
        self._note_pace()
        self.last_progress = self._clock()
        if speech.current or not speech.has_vad:
            self._end(speech.begin(speech.settled), end, end)
        self.note_flush()

    def follow(self, serving: ProviderStream) -> None:
        """This connection serves now, and has just been given the replay."""
        self._serving, self.speech.replayed_until = serving, self.buffer.end
        if not (serving.is_live or self.speech.has_vad):  # any of the rest may be speech
            self._read = serving.read_until()

    def leave(self, stream: ProviderStream) -> None:
        if stream is self._serving:
            self.read_until()
            self._serving = None

    def read_until(self) -> float:
        """The furthest that a serving provider has read."""
        if self._serving:
            self._read = max(self._read, self._serving.read_until())
        return self._read

    def tidy(self) -> None:
        buffer, read = self.buffer, self.read_until()
        self._note_pace()
        if read < buffer.start - ROUNDING and not self._has_overflowed:
            self._has_overflowed = True
            message = "more than %g s of audio is waiting for an STT; a failover loses the oldest"
            logger.warning(message, limits.REPLAY_LIMIT)
        buffer.drop_before(self.speech.tidy(buffer.start, read))

    def _position(self) -> float:
        return self.buffer.end + length_of(self._outer._input_ch._queue)

    def _end(self, utterance: Utterance, end: float, closed: float) -> None:
        utterance.end, utterance.closed = end, closed
        if self.has_interim_words or not utterance.could_end_with(self.speech.last_final):
            utterance.waiting_since = self._clock()

    def _note_pace(self) -> None:
        """A recording may be pushed at once, to a server that works no faster than it plays."""
        added, self._paced = self.buffer.end - self._paced, self.buffer.end
        self._plays_until = max(self._plays_until + added, self._clock())

    # What is late

    @property
    def delay(self) -> float:
        usual = self.timeout * (limits.AFTER_A_LOSS if self.has_just_lost else 1)
        return usual if self._set_delay is None else self._set_delay

    @property
    def has_interim_words(self) -> bool:
        return self.speech.interim_from < math.inf

    @property
    def awaits_final(self) -> bool:
        return any(u.waiting_since < math.inf for u in self.speech.utterances[-1:])

    def deadlines(self, serving: ProviderStream) -> dict[Utterance, float]:
        """The loop time at which each utterance that awaits its final transcript is late."""
        waiting, deadlines = [u for u in self.speech.utterances if u.waiting_since < math.inf], {}
        limit = turn_limit(serving.provider, self.stt_ends_turns) if waiting else 0.0
        for u in waiting:
            # The provider may have heard no end, if the caller soon went on. But a caller who
            # keeps saying "hello?" must not hold the turn of a deaf one open for ever.
            pause = u.resumed - u.closed
            is_young = u.end - waiting[0].end < self.timeout
            if pause < max(min(limits.SHORT_PAUSE, self.delay), limit if is_young else 0.0):
                continue
            since = max(u.waiting_since, self.last_progress)
            if needs_flush(self._outer):
                since = max(since, u.flushed_at)
            if self.buffer.input_ended and self._set_delay is None:
                since = max(since, self._plays_until)
            by_design = limit - (u.closed - u.end)
            deadlines[u] = since + max(self.delay, by_design + min(self.delay, limits.FINAL_TAKES))
        return deadlines

    def overdue(self, serving: ProviderStream, now: float) -> list[Utterance]:
        late = [u for u, deadline in self.deadlines(serving).items() if deadline <= now]
        # While the agent cannot be interrupted, the VAD hears the caller and the STT gets zeros.
        starts = {u: max(u.start - limits.SPEECH_TAIL, self.speech.settled) for u in late}
        return [u for u in late if self.buffer.has_sound(starts[u], u.closed)]

    def may_be_coughs(self, overdue: list[Utterance]) -> bool:
        """Only short sounds, and not the repeated tries of a caller who hears silence."""
        speech = self.speech
        sounds = [u for u in speech.utterances if speech.last_final < u.end <= overdue[-1].end]
        longest = max((u.end - max(u.start, speech.last_final) for u in sounds), default=0.0)
        pauses = (u.start - earlier.end for earlier, u in pairwise(sounds) if not u.is_over_agent)
        tries = 1 + sum(limits.SHORT_PAUSE < p < limits.NOISE * self.timeout for p in pauses)
        return not self.has_interim_words and longest <= limits.SHORT_SOUND and tries < limits.TRIES

    def can_replay_after(self, serving: ProviderStream, overdue: Sequence[Utterance] = ()) -> bool:
        """A backup that had only the end of the audio would replace all of its words."""
        starts = [serving.read_until(), *(u.start for u in overdue[-1:])]
        return max(min(starts), self.speech.settled) >= self.buffer.start - ROUNDING

    def stalls_at(self, serving: ProviderStream) -> float:
        """Not after a short hedge delay, since a provider reads nothing while it connects."""
        return serving.unread_since() + max(self.timeout, self.delay)

    def gives_up_at(self, serving: ProviderStream) -> float:
        """On a provider that does not read, or that stays open once its input has ended."""
        since = serving.unread_since()
        if since < math.inf or not self.buffer.input_ended:
            return since + limits.GIVE_UP * self.timeout
        since = max(self.last_progress, serving.read_at, self._plays_until)
        owes = (
            self.has_interim_words or is_batch(serving.provider) or self.overdue(serving, math.inf)
        )
        return since + (limits.GIVE_UP if owes else limits.LAST_WORDS) * self.timeout
