"""Feeds a caller's audio to one STT stream after another, so that a failover loses none."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

from livekit import rtc
from livekit.agents.stt import SpeechEvent, SpeechEventType

from ...settings import logger
from . import limits

_UTTERANCE = ("start_of_speech", "interim_transcript", "preflight_transcript")


def send(stream: Any, item: Any) -> bool:
    """False if the stream has died. Its reader is about to find out why."""
    try:
        stream.push_frame(item) if isinstance(item, rtc.AudioFrame) else stream.flush()
    except Exception:
        if not (stream._input_ch.closed or stream._event_ch.closed):
            logger.exception("%s refused audio", stream._stt.label)
        return False
    return True


def _length(item: Any) -> int:
    """In microseconds, so that sums are exact. A flush has none."""
    return round(item.duration * 1e6) if isinstance(item, rtc.AudioFrame) else 0


class Replay:
    def __init__(self) -> None:
        self._items: deque[Any] = deque()  # frames and flushes, oldest first
        self._length = self._pushed = 0
        self._speech_ended: int | None = None
        self._stream: Any = None
        self._mid_utterance = self._ended = self._overflowed = False

    @property
    def seconds(self) -> float:
        return self._length / 1e6

    def attach(self, stream: Any) -> None:
        self._stream = stream
        for item in self._items:
            send(stream, item)
        if self._ended:
            self.end()

    def detach(self) -> None:
        """The stream has failed. Keep what it did not read, and any unfinished utterance."""
        if self._stream is not None and not self._mid_utterance:
            self._keep_unread()
        self._stream, self._mid_utterance, self._speech_ended = None, False, None

    def push(self, item: Any) -> None:
        stream = self._stream
        if stream is not None and not self._mid_utterance and stream._input_ch.empty():
            self._keep(limits.REPLAY_LOOK_BACK * 1e6)
        self._items.append(item)
        self._length += (length := _length(item))
        self._pushed += length
        if self._length > limits.REPLAY_LIMIT * 1e6:
            unread = stream is None or stream._input_ch.qsize() >= len(self._items) - 1
            if self._keep(limits.REPLAY_LIMIT * 1e6) and unread and not self._overflowed:
                self._overflowed = True
                logger.warning(
                    "more than %g s of audio is waiting for an STT; a failover loses the oldest",
                    limits.REPLAY_LIMIT,
                )
        if stream is not None and not send(stream, item) and stream._event_ch.closed:
            stream._input_ch._queue.append(item)  # it has died: count this as unread too

    def end(self) -> None:
        self._ended = True
        if self._stream is not None:
            with contextlib.suppress(RuntimeError):
                self._stream.end_input()

    def note(self, event: SpeechEvent) -> None:
        if event.type == SpeechEventType.FINAL_TRANSCRIPT:
            if self._speech_ended is None:
                self._keep_unread()
            else:  # recognized as a batch, while the caller may have gone on
                self._keep(self._pushed - self._speech_ended)
            self._mid_utterance, self._speech_ended = False, None
        elif event.type in _UTTERANCE:
            self._mid_utterance, self._speech_ended = True, None
        elif event.type == SpeechEventType.END_OF_SPEECH and self._mid_utterance:
            self._speech_ended = self._pushed - sum(map(_length, self._stream._input_ch._queue))

    def _keep_unread(self) -> None:
        unread = self._stream._input_ch._queue
        # By duration, since a stream may have resampled what it holds.
        self._keep(sum(map(_length, unread)), flush=bool(unread))

    def _keep(self, length: float, *, flush: bool = False) -> bool:
        """Drop whole items from the front while `length` remains. True if any were dropped."""
        count = len(self._items)
        while len(self._items) > flush and self._length - _length(self._items[0]) >= length:
            self._length -= _length(self._items.popleft())
        return len(self._items) < count
