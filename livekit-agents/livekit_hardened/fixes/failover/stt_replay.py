"""Feeds a caller's audio to one STT stream after another, so that a failover loses none."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection
from typing import Any

from livekit.agents.stt import RecognizeStream, SpeechEvent, SpeechEventType

from ...providers import limits
from ...providers.silence import Attempt
from ...settings import logger

_LIMIT, _LOOK_BACK = limits.REPLAY_LIMIT * 1e6, limits.REPLAY_LOOK_BACK * 1e6
_Flush = RecognizeStream._FlushSentinel
_UTTERANCE = ("start_of_speech", "interim_transcript", "preflight_transcript")


def send(stream: RecognizeStream, attempt: Attempt, item: Any) -> None:
    unread = stream._input_ch._queue
    if not unread or len(unread) < attempt.backlog:  # it is keeping up, or catching up
        attempt.quiet_since = attempt.clock()
    try:
        stream.push_frame(item) if type(item) is not _Flush else stream.flush()
    except Exception:
        if stream._event_ch.closed:  # it has died, and its reader is about to find out why
            unread.append(item)
        elif not stream._input_ch.closed:
            logger.exception("%s refused audio", stream._stt.label)
    attempt.backlog = len(unread)


def _length(item: Any) -> int:
    """In microseconds, so that sums are exact. A flush has none."""
    return 0 if type(item) is _Flush else int(item.duration * 1e6 + 0.5)


class Replay:
    def __init__(self) -> None:
        self._items: deque[tuple[Any, int]] = deque()  # frames and flushes, with their lengths
        self._length = self._pushed = 0
        self._trim_at = _LOOK_BACK
        self._speech_ended: int | None = None
        self._stream: RecognizeStream | None = None
        self._mid_utterance = self._ended = self._overflowed = False

    @property
    def seconds(self) -> float:
        return self._length / 1e6

    def attach(self, stream: RecognizeStream, attempt: Attempt) -> None:
        self._stream, self._attempt = stream, attempt
        for item, _ in self._items:
            send(stream, attempt, item)
        if self._ended:
            self.end()

    def detach(self) -> None:
        """The stream has failed. Keep what it did not read, and any unfinished utterance."""
        if self._stream is not None and not self._mid_utterance:
            self._keep_unread()
        self._stream, self._mid_utterance, self._speech_ended = None, False, None

    def push(self, item: Any) -> None:
        length = _length(item)
        self._items.append((item, length))
        self._length += length
        self._pushed += length
        if self._length > self._trim_at:
            self._trim()
        if self._stream is not None:
            send(self._stream, self._attempt, item)

    def _trim(self) -> None:
        unread = len(self._stream._input_ch._queue) if self._stream else len(self._items)
        if not unread and not self._mid_utterance:
            self._keep(_LOOK_BACK)
        elif self._keep(_LIMIT) and unread >= len(self._items) and not self._overflowed:
            self._overflowed = True
            logger.warning(
                "more than %g s of audio is waiting for an STT; a failover loses the oldest",
                limits.REPLAY_LIMIT,
            )
        # In batches while there is room, since `push` runs for every frame.
        self._trim_at = min(self._length + _LOOK_BACK, _LIMIT)

    def end(self) -> None:
        self._ended = True
        if self._stream is not None:
            if self._stream._input_ch.empty():
                self._attempt.note()
            with contextlib.suppress(RuntimeError):
                self._stream.end_input()

    def note(self, event: SpeechEvent) -> None:
        if event.type == SpeechEventType.FINAL_TRANSCRIPT:
            if self._speech_ended is None:
                self._keep_unread()
            else:  # recognized as a batch, while the caller may have gone on
                self._keep(self._pushed - self._speech_ended)
            self._mid_utterance, self._speech_ended = False, None
            self._trim_at = _LOOK_BACK
        elif event.type in _UTTERANCE:
            self._mid_utterance, self._speech_ended = True, None
        elif event.type == SpeechEventType.END_OF_SPEECH and self._mid_utterance:
            self._speech_ended = self._pushed - sum(map(_length, self._unread()))

    def _unread(self) -> Collection[Any]:
        return self._stream._input_ch._queue if self._stream else ()

    def _keep_unread(self) -> None:
        unread = self._unread()
        # By duration, since a stream may have resampled what it holds.
        self._keep(sum(map(_length, unread)), flush=bool(unread))

    def _keep(self, length: float, *, flush: bool = False) -> bool:
        """Drop whole items from the front while `length` remains. True if any were dropped."""
        count = len(self._items)
        while len(self._items) > flush and self._length - self._items[0][1] >= length:
            self._length -= self._items.popleft()[1]
        return len(self._items) < count
