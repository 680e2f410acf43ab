"""One provider's stream: what it has been sent, how far it has read, and how it is closed."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from livekit import rtc
from livekit.agents.stt import STT, RecognizeStream, SpeechEvent
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream
from livekit.agents.utils import aio, is_given

from ...call.tasks import Task
from ...patching import Patch, log_own_error
from ...providers.background import BackgroundTasks, spawn
from ...seams import upstream_is_at_least
from ...settings import logger
from . import stt_timeline
from .stt_limits import END_PADDING
from .stt_repeats import Repeats
from .stt_replay import ROUNDING, Flush, Span, Tape, length_of

_PIECES = 100  # the latest cuts, which is far more than a provider has transcripts pending for


class _Piece(NamedTuple):
    """A stretch of the tape, and how much the connection had been sent before it."""

    after: float
    start: float
    end: float


def needs_flush(stream: RecognizeStream) -> bool:
    """Whether it gives a final transcript only when it is flushed."""
    if upstream_is_at_least("1.9.0"):
        return bool(stream.manual_flush)  # type: ignore[attr-defined, unused-ignore]
    return upstream_is_at_least("1.8.9") and stream._stt.capabilities.manual_flush


class Leg:
    def __init__(
        self, outer: FallbackRecognizeStream, provider: STT[Any], tape: Tape, *, retries: int
    ) -> None:
        adapter = outer._fallback_adapter
        options = dataclasses.replace(
            outer._conn_options,
            max_retry=retries,
            timeout=adapter._attempt_timeout,
            retry_interval=adapter._retry_interval,
        )
        self.provider, self._outer, self._tape = provider, outer, tape
        self.stream = provider.stream(language=outer._language, conn_options=options)
        self._clock = asyncio.get_running_loop().time
        self.opened_at = self.read_at = self.replayed_at = self._clock()
        self.repeats = Repeats([])
        self._backlog = 0
        self._start_again()

    def _start_again(self) -> None:
        self.is_live = False
        """It has caught up, and gets each frame as it comes."""
        self.sent_until = 0.0
        self._pieces: deque[_Piece] = deque(maxlen=_PIECES)
        self._sent = 0.0
        self._is_cut = False

    def send(self, item: Any) -> None:
        stream = self.stream
        unread = stream._input_ch._queue
        if not unread or len(unread) < self._backlog:  # it is keeping up, or catching up
            self.read_at = self._clock()
        try:
            stream.push_frame(item) if type(item) is not Flush else stream.flush()
        except Exception:
            if stream._event_ch.closed:  # it has died, and its reader is about to find out why
                unread.append(item)
            elif not stream._input_ch.closed:
                logger.exception("%s refused audio", self.provider.label)
        self._backlog = len(unread)

    def send_utterance(self, spans: Iterable[Span], until: float) -> None:
        """Send the audio up to `until` and no further, so that it gives no later words."""
        frames = [item for item in self._replay(spans, until) if type(item) is not Flush]
        self._is_cut = True
        if self._tape.input_ended and until >= self._tape.end - ROUNDING:
            self.end_input()
        elif frames:
            rate, channels = frames[-1].sample_rate, frames[-1].num_channels
            silence = rtc.AudioFrame.create(rate, channels, rate // 10)
            for _ in range(round(END_PADDING / silence.duration)):
                self.send(silence)
                self._sent += silence.duration
            if needs_flush(self.stream):
                self.send(Flush())

    def catch_up(self, spans: Iterable[Span]) -> None:
        """Send the rest of what is owed. The live audio must follow."""
        if not self.is_live:
            self._replay(spans, math.inf)
            self._add_piece(self._tape.end, math.inf)
            self.is_live = True
        if self._tape.input_ended:
            self.end_input()

    def end_input(self) -> None:
        if not self._has_unread():
            self.read_at = self._clock()
        with contextlib.suppress(RuntimeError):  # it has ended already
            self.stream.end_input()
        self._backlog = self.stream._input_ch.qsize()

    def _replay(self, spans: Iterable[Span], until: float) -> list[Any]:
        self.replayed_at = self._clock()
        sent: list[Any] = []
        for start, end in spans:
            start, end = max(start, self.sent_until), min(end, until)
            items, (first, last) = self._tape.cut(start, end)
            if items and start <= end:
                self._add_piece(first, last)
                self._sent, self.sent_until = self._sent + last - first, last
                sent += items
        for item in sent:
            self.send(item)
        return sent

    def _add_piece(self, start: float, end: float) -> None:
        self._is_cut |= bool(self._pieces) and start > self._pieces[-1].end + ROUNDING
        self._pieces.append(_Piece(self._sent, start, end))

    def _has_unread(self) -> bool:
        """Each look also notes its progress, which nothing announces."""
        unread = self.stream._input_ch.qsize()
        if unread < self._backlog:
            self.read_at, self._backlog = self._clock(), unread
        return unread > 0

    def stalled_since(self) -> float:
        """The loop time since which it has left audio unread. Infinite if it has left none."""
        return self.read_at if self._has_unread() else math.inf

    def read_until(self) -> float:
        """By duration, since a stream may have resampled what it holds."""
        if not self._has_unread() or not self._pieces:
            return self._tape.end if self.is_live else self.sent_until
        live = self._tape.end - self._pieces[-1].start if self.is_live else 0.0
        return self._position(self._sent + live - length_of(self.stream._input_ch._queue))

    def _position(self, seconds: float, *, is_end: bool = False) -> float:
        """Where on the tape this connection was, that long after its first frame."""
        inside = seconds - ROUNDING if is_end else seconds + ROUNDING  # which side of a cut
        earlier = (piece for piece in reversed(self._pieces) if piece.after <= inside)
        piece = next(earlier, self._pieces[0])
        return min(piece.start + max(0.0, seconds - piece.after), piece.end)

    def place_of(self, event: SpeechEvent) -> Span | None:
        """Where a transcript's words are on the tape. Plugins say "unknown" by 0 or the offset."""
        data, offset = event.alternatives[0], self.stream.start_time_offset
        # Older Deepgram plugins give the end of the first word as the transcript's.
        ends = (timed.end_time for timed in (data, *(data.words or ())))
        latest = max((end for end in ends if is_given(end) and end), default=-math.inf)
        if not (self._pieces and latest > offset + ROUNDING):
            return None
        end = self._position(latest - offset, is_end=True)
        return (self._position(data.start_time - offset) if data.start_time else end), end

    def correct_times(self, event: SpeechEvent) -> None:
        """The provider's clock knows nothing of audio that was left out, or added."""
        if not (self._is_cut and self._pieces and event.alternatives):
            return
        offset = self.stream.start_time_offset
        began = (stt_timeline.elapsed(self._outer) or 0.0) - self._tape.end
        for data in event.alternatives:
            for timed in (data, *(data.words or ())):
                start, end = timed.start_time, timed.end_time
                if is_given(start) and start and start >= offset:
                    timed.start_time = began + self._position(start - offset)
                if is_given(end) and end and end > offset:
                    timed.end_time = began + self._position(end - offset, is_end=True)

    def on_reconnect(self, resend: Callable[[], None]) -> None:
        """Call `resend` when the plugin's own retry begins, with its input emptied."""
        stream, run = self.stream, self.stream._run
        is_retry = False

        async def retry(*args: Any, **kwargs: Any) -> None:
            while not stream._event_ch.empty():  # the last connection's transcripts count first
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            try:
                resend()
            except Exception:
                log_own_error("replaying audio")
            await run(*args, **kwargs)

        def attempt(*args: Any, **kwargs: Any) -> Awaitable[None]:
            nonlocal is_retry
            chosen, is_retry = retry if is_retry else run, True
            return chosen(*args, **kwargs)

        if not isinstance(stream, FallbackRecognizeStream):  # which replays by itself
            vars(stream)["_run"] = attempt
            stream._task.add_done_callback(lambda _: vars(stream).pop("_run"))

    def rewind(self, refill: Callable[[], None]) -> None:
        """Take back what is unread, for a new connection. That does not count as reading it."""
        stream, stalled_since = self.stream, self.stalled_since()
        channel = stream._input_ch
        if channel.closed:
            channel = stream._input_ch = type(channel)()
        while not channel.empty():
            channel.recv_nowait()
        if upstream_is_at_least("1.9.0"):
            channel.restart_provider_clock()  # type: ignore[attr-defined, unused-ignore]
        stream._resampler = None
        self._start_again()
        refill()
        self.read_at = min(self.read_at, stalled_since)

    def close_in_background(self, background: BackgroundTasks) -> Task:
        """A failed provider's slow close would be dead air."""
        name = f"close of {self.provider.label}"
        task = spawn(self.stream.__aexit__(None, None, None), name)
        background.finish_in_background(task, name)
        return task


def plan(patch: Patch) -> None:
    patch.require(RecognizeStream, "_stt", "_task", "_input_ch", "_event_ch", "_resampler")
    patch.uses(RecognizeStream, "_main_task", "_run")
    patch.uses(RecognizeStream, "push_frame", "send_nowait", "_resampler")
    patch.require(FallbackRecognizeStream, "_fallback_adapter", "_language", "_conn_options")
    patch.require(aio.Chan, "_queue")
    patch.uses(aio.Chan, "send_nowait", "_queue")
    if upstream_is_at_least("1.9.0"):
        channel = RecognizeStream._InputChan  # type: ignore[attr-defined, unused-ignore]
        patch.calls(channel, "__init__")
        patch.calls(channel, "restart_provider_clock")
        patch.require(RecognizeStream, "manual_flush")
