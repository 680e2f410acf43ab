"""One connection serves the application's stream. While it is late, others are asked as well.

Such a *rival* wins by finding new words. It then stands in, only for the speech that it was asked
about, and the call goes on with a new connection. A subclass says who may be asked, and who serves.
"""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from livekit.agents.stt import STT, RecognizeStream, SpeechEvent, SpeechEventType

from ...aio.waiting import Alarm, Task, now
from ...patching import upstream_is_at_least
from ...runtime import metrics
from ...runtime.logs import guard, logger
from ..background import BackgroundTasks, spawn
from . import limits
from .connection import Connection
from .deadlines import Deadlines
from .habits import needs_flush, turn_limit
from .owed import Owed, Utterance
from .repeats import Repeats, text_of
from .replay_buffer import ROUNDING, Flush, ReplayBuffer, Span

_Type = SpeechEventType
_FINAL = _Type.FINAL_TRANSCRIPT
_INTERIM = (_Type.INTERIM_TRANSCRIPT, _Type.PREFLIGHT_TRANSCRIPT)


class Transcriber(ABC):
    def __init__(
        self,
        outer: RecognizeStream,
        timeout: float,
        delay: float | None,
        background: BackgroundTasks,
    ) -> None:
        self.outer, self.timeout = outer, timeout if timeout > 0 else math.inf
        self.buffer, self.owed = ReplayBuffer(), Owed(self.timeout)
        self.deadlines = Deadlines(outer, self.owed, self.timeout, delay)
        self.serving: Connection | None = None
        self.rivals: list[Connection] = []
        self.live: list[Connection] = []
        self.asked_until: dict[int, float] = {}  # by a provider's id, since the last answer
        self.closing: set[Task] = set()
        self.alarm, self._background = Alarm(), background
        self._tries_needed = limits.TRIES
        self._tidy_at = self._first_offset = 0.0
        self._began: float | None = None  # the outer stream's timeline, by the wall clock

    @abstractmethod
    def ask(self, serving: Connection, overdue: list[Utterance], moment: float) -> float:
        """Open a rival if one is due. Returns the loop time at which another may be."""

    @abstractmethod
    def replace_serving(self) -> None: ...

    @abstractmethod
    def pass_on(self, source: Connection, event: SpeechEvent) -> None: ...

    # The caller's audio

    def push(self, item: Any) -> None:
        self.buffer.push(item)
        if self.buffer.end > self._tidy_at:  # not for each frame, to save time
            with guard("trimming an STT's audio"):
                self.tidy()
        for connection in self.live:
            connection.send(item)
        if type(item) is Flush:
            for utterance in self.owed.utterances:
                utterance.flushed_at = min(utterance.flushed_at, now())
            self.alarm.ring()

    def tidy(self) -> None:
        self._tidy_at = self.buffer.end + limits.LOOK_BACK
        if self._began is None:  # the first frame, with which the timeline may begin
            self._first_offset = self.outer.start_time_offset
            self._began = _timeline_began(self.outer) or time.time() - self.buffer.end
            for connection in self.live if upstream_is_at_least("1.9.0") else ():
                self._join_timeline(connection)
        self.note_reading()
        self.buffer.drop_before(self.owed.tidy(self.buffer.start))

    def note_reading(self) -> None:
        if self.serving:
            self.owed.read = max(self.owed.read, self.serving.read_until())

    def end_utterance(self) -> None:
        for connection in self.live:
            # The session flushes only if the outer stream says that it needs it.
            if needs_flush(connection.stream) and not needs_flush(self.outer):
                connection.send(Flush())
        if self.owed.awaits_final:
            self.alarm.ring()

    def go_live(self, connection: Connection) -> None:
        """Replay what is owed, and go on with each frame as it comes."""
        connection.catch_up(self._replay())
        connection.repeats = Repeats(self.owed.reported_text)
        if not connection.had_replay:
            self._join_timeline(connection)
        if self.buffer.input_ended:
            connection.end_input()
        elif needs_flush(connection.stream) and self.owed.awaits_final:
            connection.send(Flush())
        if connection not in self.live:
            self.live.append(connection)

    def serve(self, connection: Connection) -> None:
        self.serving, self.owed.replayed_until = connection, self.buffer.end
        self.deadlines.last_progress = now()
        self.alarm.ring()

    def _replay(self) -> list[Span]:
        self.note_reading()
        with guard("choosing the audio to replay"):
            return self.owed.spans(self.buffer.end)
        return [(self.owed.read, self.buffer.end)]

    def _join_timeline(self, connection: Connection) -> None:
        began = self._began or _timeline_began(self.outer)
        if began and connection.stream is not self.outer:
            connection.stream.start_time_offset = max(0.0, time.time() - began)

    # Asking again

    async def review_and_sleep(self) -> None:
        next_review = now() + self.timeout
        with guard("judging an STT"):
            moment = now() + 1e-6  # a timer may fire that much early
            times = self.review(self.serving, moment) if self.serving else ()
            next_review = min((when for when in times if when > moment), default=math.inf)
        if await self.alarm.sleep_until(next_review) > limits.LOOP_BLOCKED:
            await asyncio.sleep(limits.LOOP_BLOCKED)

    def review(self, serving: Connection, moment: float) -> Iterable[float]:
        """Do what is due. Returns the loop times at which more may be."""
        if not serving.is_live:
            return self._review_stand_in(serving, moment)
        deadlines = self.deadlines.of_utterances(serving)
        overdue = self.overdue(deadlines, moment)
        if not (self.is_late(serving, overdue, moment) and self.can_replay(serving, overdue)):
            self.dismiss_rivals()
            return deadlines.values()
        for rival in [r for r in self.rivals if moment >= self._ends_at(r, overdue)]:
            if rival.unread_since() < math.inf:
                self.asked_until.pop(id(rival.provider), None)
            self.dismiss(rival)
        ask_at = self.ask(serving, overdue, moment)
        for rival in self.rivals:
            self._send_overdue(rival, overdue)
        return [ask_at, *deadlines.values(), *(self._ends_at(r, overdue) for r in self.rivals)]

    def is_late(self, serving: Connection, overdue: list[Utterance], moment: float) -> bool:
        return bool(overdue)

    def can_replay(self, serving: Connection, overdue: list[Utterance]) -> bool:
        """A connection that had only the end of the audio would replace all of its words."""
        starts = [serving.read_until(), *(u.start for u in overdue[-1:])]
        return max(min(starts), self.owed.settled) >= self.buffer.start - ROUNDING

    def overdue(self, deadlines: dict[Utterance, float], moment: float) -> list[Utterance]:
        late = []
        for u, deadline in deadlines.items():
            # An agent that cannot be interrupted gives its VAD the caller, and its STT zeros.
            start = max(u.start - limits.SPEECH_TAIL, self.owed.settled)
            if deadline <= moment and self.buffer.has_sound(start, u.closed):
                u.was_late = True
                late.append(u)
        return late

    def may_ask_itself(self, serving: Connection, overdue: list[Utterance]) -> bool:
        """Within the budget. Noise can spend that, so a caller who keeps trying goes beyond it."""
        is_sentence = any(u.end - u.start > limits.SHORT_SOUND for u in overdue)
        if not serving.pace or serving.pace.take_extra(may_overdraw=is_sentence):
            return bool(serving.pace)
        if all(utterance.tries < self._tries_needed for utterance in overdue):
            return False
        self._tries_needed *= limits.MORE_TRIES
        metrics.EXTRA_REQUESTS.record(kind="stt")
        return True

    def _send_overdue(self, rival: Connection, overdue: list[Utterance]) -> None:
        """No later audio, so that it cannot win by being quicker with words that are not late."""
        if not rival.is_live and overdue and overdue[-1].closed > rival.sent_until + ROUNDING:
            spans = self._replay()
            if not rival.sent_until:
                rival.repeats = Repeats(self.owed.reported_text)
            silence = limits.FINAL_TAKES + turn_limit(rival.provider, self.deadlines.stt_ends_turns)
            rival.send_alone(spans, overdue[-1].closed, silence)

    def _ends_at(self, rival: Connection, overdue: list[Utterance]) -> float:
        """When it has read nothing, or found nothing, for long enough."""
        patience = limits.SECOND_OPINION * self.timeout if overdue else math.inf
        return min(rival.unread_since() + self.timeout, rival.opened_at + patience)

    def _review_stand_in(self, stand_in: Connection, moment: float) -> list[float]:
        """Some streams stay open after their last transcript."""
        has_finished = self.owed.has_answered(stand_in.sent_until)
        patience = min(
            limits.FINAL_TAKES, self.deadlines.delay(stand_in) if has_finished else math.inf
        )
        done_at = self.deadlines.last_progress + (self.timeout if stand_in.is_batch else patience)
        if moment >= done_at:
            self._hand_back(stand_in, has_finished=has_finished)
        return [done_at]

    def _hand_back(self, stand_in: Connection, *, has_finished: bool) -> None:
        self.dismiss(stand_in)
        if has_finished:
            self.owed.settle(stand_in.sent_until)
        self.replace_serving()

    # Connections

    def read(self, provider: STT[Any], stream: RecognizeStream) -> Connection:
        async def read() -> None:
            try:
                await stream.__aenter__()
                async for event in stream:
                    self.on_event(connection, event)
            except Exception as error:
                self.on_end(connection, error)
            else:
                self.on_end(connection, None)

        connection = Connection(provider, stream, self.buffer)
        connection.reader = spawn(read(), f"reader of {provider.label}")
        return connection

    def dismiss(self, connection: Connection) -> None:
        """It closes in the background, since a failed provider's slow close would be dead air."""
        self.note_reading()
        self.serving = None if connection is self.serving else self.serving
        self.rivals = [other for other in self.rivals if other is not connection]
        self.live = [other for other in self.live if other is not connection]
        connection.reader.cancel()
        with guard("leaving an STT"):
            connection.report_usage()
        name = f"close of {connection.provider.label}"
        for task in (connection.reader, spawn(connection.stream.__aexit__(None, None, None), name)):
            self.closing.add(task)
            task.add_done_callback(self.closing.discard)
            self._background.finish_in_background(task, name)

    def dismiss_rivals(self) -> None:
        for rival in self.rivals:
            self.dismiss(rival)
        self.asked_until.clear()

    # What they say

    def on_event(self, source: Connection, event: SpeechEvent) -> None:
        fresh: SpeechEvent | None = event
        with guard("reading a transcript"):
            if event.type == _Type.RECOGNITION_USAGE:
                source.billed = source.seconds_read()
            place = source.place_of(event) if event.type == _FINAL else None
            if source.had_replay and self._began is not None:
                origin = max(self._first_offset, time.time() - self._began - self.buffer.end)
                source.correct_times(event, origin)
            fresh = source.repeats.remove(event)
            if fresh and self.serving and source in self.rivals and _wins(source, fresh):
                self.on_win(source, self.serving)
            if fresh and source is self.serving and fresh.type == _FINAL:
                self.on_final(source, text_of(fresh), place)
            elif fresh and source is self.serving:
                self._note_progress(source, fresh)
        if fresh and source is self.serving:
            self.pass_on(source, fresh)

    def on_win(self, winner: Connection, late: Connection) -> None:
        logger.warning("%s was late, and %s answered", late.provider.label, winner.provider.label)
        deadlines = self.deadlines
        deadlines.has_just_lost, self._tries_needed = True, limits.TRIES
        # Later utterances may be late already.
        self._send_overdue(winner, self.overdue(deadlines.of_utterances(late), now()))
        self.note_reading()
        self.rivals.remove(winner)
        if not winner.is_live:
            winner.end_input()
        self.serve(winner)
        if not (winner.is_live or self.owed.has_vad):  # any of the rest may be speech
            self.owed.read = winner.read_until()
        while winner.held:
            self.pass_on(winner, winner.held.popleft())

    def on_final(self, source: Connection, text: str, place: Span | None) -> None:
        """Even an empty one is an answer."""
        deadlines, moment = self.deadlines, now()
        if source.pace:
            waited = (
                deadlines.waited(source, moment) if source.is_live else moment - source.opened_at
            )
            source.pace.note_answer(waited)
        self.dismiss_rivals()
        if text:
            source.repeats = Repeats()
        deadlines.last_progress = moment
        self.owed.note_final(text, place, source.read_until())
        if source.is_live:
            deadlines.has_just_lost = False
        else:
            self.alarm.ring()

    def _note_progress(self, source: Connection, event: SpeechEvent) -> None:
        owed = self.owed
        if not source.is_live:
            self.deadlines.last_progress = now()
        elif event.type in _INTERIM and text_of(event):
            self.deadlines.last_progress = now()
            if not owed.has_interim_words:
                owed.interim_from = source.read_until() - limits.LOOK_BACK
            self.dismiss_rivals()
        elif event.type == _Type.START_OF_SPEECH and not owed.has_vad:
            owed.begin(source.read_until() - 2 * ROUNDING)  # so before any transcript of it
        elif event.type == _Type.END_OF_SPEECH and not owed.has_vad and (ended := owed.current):
            # A batch STT's reports come from a VAD of its own.
            owed.end(ended, source.read_until(), source.read_until(), is_due=source.is_batch)
            self.alarm.ring()

    def on_end(self, source: Connection, error: Exception | None) -> None:
        self.alarm.ring()
        if source is self.serving:
            self._hand_back(source, has_finished=error is None)
        else:
            self.dismiss(source)


def _wins(rival: Connection, event: SpeechEvent) -> bool:
    """By new words. What comes before them is held."""
    has_words = event.type == _FINAL and bool(text_of(event))
    if has_words and not rival.repeats.might_explain(event):
        return True
    if has_words or event.type in (_Type.START_OF_SPEECH, _Type.END_OF_SPEECH):
        rival.held.append(event)
    return False


def _timeline_began(stream: RecognizeStream) -> float | None:
    if upstream_is_at_least("1.9.0"):
        return stream._input_ch.input_started_at  # type: ignore[attr-defined, no-any-return, unused-ignore]
    return stream._start_time - stream.start_time_offset
