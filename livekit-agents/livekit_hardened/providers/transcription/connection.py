"""One stream of a provider: what it has been sent, how far it has read, and what its times mean."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from livekit import rtc
from livekit.agents.metrics.base import Metadata, STTMetrics
from livekit.agents.stt import STT, RecognizeStream, SpeechEvent, StreamAdapter
from livekit.agents.utils import is_given

from ...aio.waiting import Task, now
from ...patching import upstream_is_at_least
from ...runtime.logs import logger
from ..pace import pace_of
from ..repeatable import may_ask_twice
from .habits import needs_flush
from .repeats import Repeats, text_of
from .replay_buffer import ROUNDING, Flush, ReplayBuffer, Span


class Connection:
    """A *live* one gets each frame as it comes. Any other gets only the speech that is late."""

    reader: Task

    def __init__(self, provider: STT[Any], stream: RecognizeStream, buffer: ReplayBuffer) -> None:
        self.provider, self.stream, self._buffer = provider, stream, buffer
        self.is_batch = isinstance(provider, StreamAdapter)
        self.pace = pace_of("stt", provider) if may_ask_twice(provider) else None
        self.opened_at = self.read_at = now()
        self.is_live, self._backlog = False, 0
        self.held: deque[SpeechEvent] = deque(maxlen=8)  # passed on if it finds new words
        self.start_over()

    def start_over(self, live_from: float | None = None) -> None:
        """For a new socket, whose timestamps begin again."""
        self.repeats = Repeats()
        self.had_replay = False
        self.sent_until = self._sent = self.billed = 0.0
        # For each stretch of audio: the seconds sent before it, and its position in the buffer.
        # No provider has transcripts pending for more than the latest 100.
        self._stretches: deque[tuple[float, float]] = deque(maxlen=100)
        if live_from is not None:
            self.is_live = True
            self._stretches.append((0.0, live_from))

    # Sending

    def send(self, item: Any) -> None:
        stream = self.stream
        unread = stream._input_ch._queue
        if not unread or len(unread) < self._backlog:  # it is keeping up, or catching up
            self.read_at = now()
        try:
            stream.push_frame(item) if type(item) is not Flush else stream.flush()
        except Exception:
            if stream._event_ch.closed:  # it has died, and its reader is about to find out why
                unread.append(item)
            elif not stream._input_ch.closed:
                logger.exception("%s refused audio", self.provider.label)
        self._backlog = len(unread)

    def catch_up(self, spans: Iterable[Span]) -> None:
        """Replay these, in place of whatever it has not read. The live audio must follow."""
        channel, unread_since = self.stream._input_ch, self.unread_since()
        if self.is_live:
            while not channel.empty():
                channel.recv_nowait()
            channel._closed = False
            channel._close_ev.clear()
            if upstream_is_at_least("1.9.0"):
                channel.restart_provider_clock()  # type: ignore[attr-defined, unused-ignore]
        self.start_over()
        self._replay(spans, math.inf)
        self._stretches.append((self._sent, self._buffer.end))
        self.is_live, self.had_replay = True, self._buffer.end > 0
        self.read_at = min(self.read_at, unread_since)  # to redial is not to read

    def send_alone(self, spans: Iterable[Span], until: float, silence: float) -> None:
        """Replay up to `until` and no further, with enough silence for it to find the end."""
        if last := self._replay(spans, until):
            rate = last.sample_rate
            quiet = rtc.AudioFrame.create(rate, last.num_channels, rate // 10)
            for _ in range(round(silence / quiet.duration)):
                self.send(quiet)
                self._sent += quiet.duration
            if needs_flush(self.stream):
                self.send(Flush())
        self.sent_until = until

    def end_input(self) -> None:
        if self.unread_since() == math.inf:
            self.read_at = now()
        with contextlib.suppress(RuntimeError):  # it has ended already
            self.stream.end_input()
        self._backlog = self.stream._input_ch.qsize()

    def _replay(self, spans: Iterable[Span], until: float) -> rtc.AudioFrame | None:
        last, self.had_replay = None, True
        for start, end in spans:
            items = list(self._buffer.between(max(start, self.sent_until), min(end, until)))
            if items and start < until:
                first, self.sent_until = items[0][1][0], items[-1][1][1]
                self._stretches.append((self._sent, first))
                self._sent += self.sent_until - first
                for item, _ in items:
                    self.send(item)
                    last = last if type(item) is Flush else item
        return last

    # How far it has read

    def unread_since(self) -> float:
        """The loop time since which it has left audio unread. Infinite if it has left none."""
        unread = self.stream._input_ch.qsize()
        if unread < self._backlog:  # nothing announces its progress
            self.read_at, self._backlog = now(), unread
        return self.read_at if unread else math.inf

    def read_until(self) -> float:
        end = self._buffer.end if self.is_live else self.sent_until
        is_behind = self.unread_since() < math.inf and self._stretches
        return min(end, self._position(self.seconds_read())) if is_behind else end

    def seconds_read(self) -> float:
        """By duration, since a stream may have resampled what it holds."""
        live = self._buffer.end - self._stretches[-1][1] if self.is_live else 0.0
        unread = (item for item in self.stream._input_ch._queue if isinstance(item, rtc.AudioFrame))
        return self._sent + live - sum(frame.duration for frame in unread)

    def report_usage(self) -> None:
        """Before it is closed early: plugins report usage only now and then."""
        provider, seconds = self.provider, self.seconds_read() - self.billed
        if seconds > ROUNDING and not (self.stream._task.done() or self.is_batch):
            self.stream._metrics_task.cancel()  # or a plugin that reports as it closes counts twice
            usage = STTMetrics(
                label=provider.label,
                request_id="",
                timestamp=time.time(),
                duration=0.0,
                audio_duration=seconds,
                streamed=True,
                metadata=Metadata(model_name=provider.model, model_provider=provider.provider),
            )
            provider.emit("metrics_collected", usage)

    # Timestamps

    def place_of(self, event: SpeechEvent) -> Span | None:
        """Where a transcript's words are. Plugins say "unknown" by 0, or by the offset."""
        if not (self._stretches and text_of(event)):
            return None
        data, offset = event.alternatives[0], self.stream.start_time_offset
        # Older Deepgram plugins give the end of the first word as the transcript's.
        ends = (timed.end_time for timed in (data, *(data.words or ())))
        latest = max((end for end in ends if is_given(end) and end), default=-math.inf)
        if latest <= offset + ROUNDING:
            return None
        end = self._position(latest - offset, is_end=True)
        return (self._position(data.start_time - offset) if data.start_time else end), end

    def correct_times(self, event: SpeechEvent, origin: float) -> None:
        """After a replay, the provider's clock is not the caller's."""
        offset = self.stream.start_time_offset
        for data in event.alternatives if self._stretches else ():
            for timed in (data, *(data.words or ())):
                start, end = timed.start_time, timed.end_time
                has_end = is_given(end) and end and end > offset
                if is_given(start) and (start or has_end):
                    timed.start_time = origin + self._position(start - offset)
                if is_given(end) and has_end:
                    timed.end_time = origin + self._position(end - offset, is_end=True)

    def _position(self, seconds: float, *, is_end: bool = False) -> float:
        """Where in the buffer this connection was, that long after its first frame."""
        inside = seconds - ROUNDING if is_end else seconds + ROUNDING  # which side of a cut
        earlier = (stretch for stretch in reversed(self._stretches) if stretch[0] <= inside)
        sent_before, position = next(earlier, self._stretches[0])
        return position + max(0.0, seconds - sent_before)
