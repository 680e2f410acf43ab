"""One provider's stream: what it has been sent, how far it has read, and how it is closed."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from livekit import rtc
from livekit.agents.metrics.base import Metadata, STTMetrics
from livekit.agents.stt import STT, RecognizeStream, SpeechEvent, SpeechEventType
from livekit.agents.stt.fallback_adapter import FallbackRecognizeStream
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper
from livekit.agents.utils import aio, is_given

from ...patching import Patch, upstream_is_at_least
from ...providers.background import spawn
from ...runtime.logs import logger
from .batch import is_batch, report_empty_answers
from .repeats import Repeats, text_of
from .replay_buffer import ROUNDING, Flush, ReplayBuffer, Span, length_of

OnEvent = Callable[["ProviderStream", SpeechEvent], None]
OnEnd = Callable[["ProviderStream", Exception | None], None]


def needs_flush(stream: RecognizeStream) -> bool:
    """Whether it gives a final transcript only when it is flushed."""
    if upstream_is_at_least("1.9.0"):
        return bool(stream.manual_flush)  # type: ignore[attr-defined, unused-ignore]
    return upstream_is_at_least("1.8.9") and stream._stt.capabilities.manual_flush


def _elapsed(stream: RecognizeStream) -> float | None:
    """The time on a stream's timeline. From 1.9.0 it may have none until it has read a frame."""
    if upstream_is_at_least("1.9.0"):
        origin = stream._input_ch.input_started_at  # type: ignore[attr-defined, unused-ignore]
        return None if origin is None else float(time.time() - origin)
    return stream.start_time_offset + time.time() - stream._start_time


class ProviderStream:
    def __init__(
        self,
        provider: STT[Any],
        stream: RecognizeStream,
        buffer: ReplayBuffer,
        on_event: OnEvent,
        on_end: OnEnd,
    ) -> None:
        self.provider, self.stream, self._buffer = provider, stream, buffer
        self._clock = asyncio.get_running_loop().time
        self.opened_at = self.read_at = self._clock()
        self._backlog = 0
        self._start_connection()
        report_empty_answers(stream)
        self.reader = spawn(self._read(on_event, on_end), f"reader of {provider.label}")

    def _start_connection(self) -> None:
        self.repeats = Repeats()
        self.held: deque[SpeechEvent] = deque(maxlen=8)
        """A backup's latest events, which are passed on if it finds new words."""
        self.is_live = self.had_replay = False
        self.sent_until = self._sent = self._billed = 0.0
        # For each stretch of audio: the seconds sent before it, and its position in the buffer.
        # No provider has transcripts pending for more than the latest 100.
        self._stretches: deque[tuple[float, float]] = deque(maxlen=100)

    async def _read(self, on_event: OnEvent, on_end: OnEnd) -> None:
        try:
            await self.stream.__aenter__()
            async for event in self.stream:
                if event.type == SpeechEventType.RECOGNITION_USAGE:
                    self._billed = self._seconds_read()
                on_event(self, event)
        except Exception as error:
            on_end(self, error)
        else:
            on_end(self, None)

    # Sending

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

    def catch_up(self, spans: Iterable[Span]) -> None:
        """Replay what it has not had of these. The live audio must follow."""
        self._replay(spans, math.inf)
        self._stretches.append((self._sent, self._buffer.end))
        self.is_live, self.had_replay = True, self._buffer.end > 0
        if self._buffer.input_ended:
            self.end_input()

    def send_alone(self, spans: Iterable[Span], until: float, silence: float) -> None:
        """Replay up to `until` and no further, with enough silence for it to find the end."""
        last = self._replay(spans, until)
        if self._buffer.input_ended and until >= self._buffer.end - ROUNDING:
            self.end_input()
        elif last:
            quiet = rtc.AudioFrame.create(
                last.sample_rate, last.num_channels, last.sample_rate // 10
            )
            for _ in range(round(silence / quiet.duration)):
                self.send(quiet)
                self._sent += quiet.duration
            if needs_flush(self.stream):
                self.send(Flush())
        self.sent_until = until

    def end_input(self) -> None:
        if self.unread_since() == math.inf:
            self.read_at = self._clock()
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
            self.read_at, self._backlog = self._clock(), unread
        return self.read_at if unread else math.inf

    def read_until(self) -> float:
        end = self._buffer.end if self.is_live else self.sent_until
        is_behind = self.unread_since() < math.inf and self._stretches
        return min(end, self._position(self._seconds_read())) if is_behind else end

    def _seconds_read(self) -> float:
        """By duration, since a stream may have resampled what it holds."""
        live = self._buffer.end - self._stretches[-1][1] if self.is_live else 0.0
        return self._sent + live - length_of(self.stream._input_ch._queue)

    def _position(self, seconds: float, *, is_end: bool = False) -> float:
        """Where in the buffer this connection was, that long after its first frame."""
        inside = seconds - ROUNDING if is_end else seconds + ROUNDING  # which side of a cut
        earlier = (stretch for stretch in reversed(self._stretches) if stretch[0] <= inside)
        sent_before, position = next(earlier, self._stretches[0])
        return position + max(0.0, seconds - sent_before)

    # Timestamps

    def join_timeline(self, outer: RecognizeStream) -> None:
        if (offset := _elapsed(outer)) is not None:
            self.stream.start_time_offset = max(0.0, offset)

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

    def correct_times(self, event: SpeechEvent, outer: RecognizeStream) -> None:
        """After a replay, the provider's clock is not the caller's."""
        if not (self.had_replay and self._stretches and event.alternatives):
            return
        offset = self.stream.start_time_offset
        origin = max(outer.start_time_offset, (_elapsed(outer) or 0.0) - self._buffer.end)
        for data in event.alternatives:
            for timed in (data, *(data.words or ())):
                start, end = timed.start_time, timed.end_time
                has_end = is_given(end) and end and end > offset
                if is_given(start) and (start or has_end):
                    timed.start_time = origin + self._position(start - offset)
                if is_given(end) and has_end:
                    timed.end_time = origin + self._position(end - offset, is_end=True)

    # Reconnecting and closing

    def on_reconnect(self, resend: Callable[[], None]) -> None:
        """Call `resend` when the plugin's own retry begins."""
        stream, run = self.stream, self.stream._run
        is_retry = False

        async def attempt(*args: Any, **kwargs: Any) -> None:
            nonlocal is_retry
            if is_retry:
                while not stream._event_ch.empty():  # the last connection's transcripts count first
                    await asyncio.sleep(0)
                await asyncio.sleep(0)
                resend()
            is_retry = True
            await run(*args, **kwargs)

        if not isinstance(stream, FallbackRecognizeStream):  # which replays by itself
            vars(stream)["_run"] = attempt
            stream._task.add_done_callback(lambda _: vars(stream).pop("_run"))

    def rewind(self, refill: Callable[[], None]) -> None:
        """Take back what is unread, for a new connection. That does not count as reading it."""
        stream, unread_since = self.stream, self.unread_since()
        channel = stream._input_ch
        if channel.closed:
            channel = stream._input_ch = type(channel)()
        while not channel.empty():
            channel.recv_nowait()
        if upstream_is_at_least("1.9.0"):
            channel.restart_provider_clock()  # type: ignore[attr-defined, unused-ignore]
        stream._resampler = None
        self._start_connection()
        refill()
        self.read_at = min(self.read_at, unread_since)

    def report_usage(self) -> None:
        """Before it is closed early: plugins report usage only now and then."""
        seconds, is_open = self._seconds_read() - self._billed, not self.stream._task.done()
        if seconds > ROUNDING and is_open and not is_batch(self.provider):
            self.stream._metrics_task.cancel()  # or a plugin that reports as it closes counts twice
            usage = STTMetrics(
                label=self.provider.label,
                request_id="",
                timestamp=time.time(),
                duration=0.0,
                audio_duration=seconds,
                streamed=True,
                metadata=Metadata(
                    model_name=self.provider.model, model_provider=self.provider.provider
                ),
            )
            self.provider.emit("metrics_collected", usage)


def plan(patch: Patch) -> None:
    patch.uses(RecognizeStream, "_main_task", "_run")
    patch.uses(RecognizeStream, "push_frame", "send_nowait", "_resampler")
    patch.uses(StreamAdapterWrapper, "_run", "_wrapped_stt", "recognize")
    patch.uses(aio.Chan, "send_nowait", "_queue")
