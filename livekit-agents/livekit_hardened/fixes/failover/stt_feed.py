"""Sends the caller's audio to the providers: first what is owed, then each frame as it comes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream

from ...patching import log_own_error
from ...seams import upstream_is_at_least
from . import stt_timeline
from .stt_caller import Caller
from .stt_leg import Leg, needs_flush
from .stt_limits import LOOK_BACK
from .stt_repeats import Repeats
from .stt_replay import Flush, Span


class Feed:
    def __init__(
        self,
        outer: FallbackRecognizeStream,
        caller: Caller,
        probes: Iterable[Leg],
        on_change: Callable[[], None],
    ) -> None:
        """`probes` is a live view. `on_change` is called when words may have become due."""
        self._outer, self._caller, self._tape = outer, caller, caller.tape
        self._probes, self._on_change = probes, on_change
        self._live: list[Leg] = []
        self._tidy_at = 0.0

    async def pump(self) -> None:
        channel: Any = self._outer._input_ch
        # From 1.9.0 the channel starts the stream's timeline when its first frame is read.
        async for item in channel:
            if not self._tape.end and upstream_is_at_least("1.9.0"):
                for leg in self._live:
                    stt_timeline.join(self._outer, leg.stream, replayed=0.0)
            self._push(item)
            if self._tape.end:
                break
        while not channel.empty():
            self._push(channel.recv_nowait())
        channel.send_nowait = self._push  # straight through: waking this task costs more per frame
        try:
            await anext(channel, None)  # so this returns only when the input ends
        finally:
            del channel.send_nowait
        self._tape.input_ended = True
        for leg in self._live:
            leg.end_input()
        self._on_change()
        try:
            self._caller.note_end_of_input()
        except Exception:
            log_own_error("ending an STT's input")

    def _push(self, item: Any) -> None:
        tape = self._tape
        tape.push(item)
        for leg in self._live:
            leg.send(item)
        for leg in self._probes:
            leg.send(item)
        if type(item) is Flush:
            self._caller.note_flush()
            self._on_change()
        elif tape.end > self._tidy_at and self._live:  # in batches, since this runs for each frame
            self._tidy_at = tape.end + LOOK_BACK
            try:
                self._caller.tidy(min(self._live, key=Leg.read_until))
            except Exception:
                log_own_error("trimming an STT's audio")

    def end_utterance(self) -> None:
        for leg in self._live:
            # The session flushes only if the adapter says that it needs it.
            if needs_flush(leg.stream) and not needs_flush(self._outer):
                leg.send(Flush())
        if self._caller.unanswered:
            self._on_change()

    def start(self, leg: Leg, owed: list[Span]) -> None:
        """Replay what it has not had of `owed`, and go on with the live audio."""
        if not leg.is_live:
            self._prepare(leg, owed)
            leg.catch_up(owed)
            is_waiting = self._caller.unanswered and not self._caller.owed.caller_is_speaking
            if is_waiting and not self._tape.input_ended and needs_flush(leg.stream):
                leg.send(Flush())
        if leg not in self._live:
            self._live.append(leg)

    def stop(self, leg: Leg) -> None:
        if leg in self._live:
            self._live.remove(leg)

    def send_overdue(self, leg: Leg, owed: list[Span], overdue: list[Span]) -> None:
        """No later audio, so that it cannot win by being quicker with words that are not late."""
        if overdue and not leg.is_live and (until := overdue[-1][1]) > leg.sent_until:
            settled = self._caller.owed.settled
            spans = sorted([*owed, *((max(start, settled), end) for start, end in overdue)])
            self._prepare(leg, spans)
            leg.send_utterance(spans, until)

    def _prepare(self, leg: Leg, spans: list[Span]) -> None:
        if not leg.sent_until:  # a new connection
            leg.repeats = Repeats(self._caller.owed.reported_words())
            first = self._tape.start_of_frame_at(spans[0][0]) if spans else self._tape.end
            stt_timeline.join(self._outer, leg.stream, replayed=self._tape.end - first)
