"""The watch on a TTS's streams, for two fixes: one before the first audio, and one after it."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from livekit.agents import APIError, tts
from livekit.agents.utils import aio

from ..aio.waiting import Task
from ..patching import Patch, Slot
from ..runtime.logs import logger
from ..session import lifecycle
from . import repeatable, reply
from .connections import retire_connections
from .pace import BACKUP_DELAY
from .passage import LETTER, SENTENCE_END, Passage
from .plugins import report_usage, tts_usage
from .watch import Watch, mute, unmute, watch_of, watch_streams

_Stream = tts.ChunkedStream | tts.SynthesizeStream

HEDGING, RESUME = "tts_hedging", "tts_resume"
enabled: set[str] = set()

# What a stream takes from its TTS when it is made. The application may have changed that since.
_OPTIONS = ("_opts", "_expressive", "_markup_key")
# On a second request's stream: whether it says again what the first had begun.
_repeats = Slot[bool]("repeats")
# On a TTS: the fewest seconds for a word in any text that it has finished. A greeting or a number
# takes long for its words, so only a text of some length counts, and never as a slow voice.
_briskest = Slot[float]("briskest")
_FASTER_THAN_ANY_VOICE, _BRISKNESS_MARGIN = 0.1, 0.85
_USUAL_VOICE, _FEWEST_WORDS = 0.3, 8


class _VoiceWatch(Watch[_Stream]):
    kind = "tts"

    def __init__(self, stream: _Stream, provider: tts.TTS[Any]) -> None:
        super().__init__(stream, provider)
        self._passage, self._options = Passage(), _options_of(provider)
        self._has_sent = False
        self._may_resume = RESUME in enabled and reply.is_in_reply()
        self._look_at(self._due_since + self._delay)

    @property
    def _text(self) -> str:
        return _text_of(self._stream)

    # When audio is due

    def note_sent(self) -> None:
        if not self._has_sent:
            self._has_sent = True
            self._restart_clock()

    def note_flush(self) -> None:
        if not (self._has_all_text() or (self._timer and self._is_due())):
            self._restart_clock()

    def _restart_clock(self) -> None:
        self._due_since = self._loop.time()
        self._look_at(self._due_since + self._delay)

    def _has_all_text(self) -> bool:
        """Upstream takes no more after a flush."""
        return isinstance(self._stream, tts.ChunkedStream) or _is_flushed(self._stream)

    def _is_due(self) -> bool:
        stream = self._stream
        if isinstance(stream, tts.ChunkedStream) or self._has_all_text():
            return bool(LETTER.search(self._text))
        if self._passage.seconds:  # it may be waiting for more
            return False
        if self._has_sent:
            return bool(SENTENCE_END.search(self._text))
        return not stream._input_ch.empty()  # it is still connecting

    def _on_output(self, output: tts.SynthesizedAudio) -> None:
        type(self._channel).send_nowait(self._channel, output)
        now, before = self._loop.time(), self._passage.seconds
        self._passage.pass_on(output.frame)
        if self._second:
            self._drop_second()
        if not before:
            self._pace.note_answer(now - self._due_since)
            self._delay = self._usual
            if not self._may_resume:
                self.end()
        elif output.is_final and (words := len(self._text.split())) >= _FEWEST_WORDS:
            briskest = _briskest.get(self._provider) or _USUAL_VOICE
            _briskest.set(self._provider, min(briskest, self._passage.seconds / words))
        self._due_since = now
        if self._timer is None and self._may_resume and self._has_all_text():
            self._look_at(now + self._delay)

    # Silence

    def _look(self) -> None:
        heard_at = reply.has_audio_until()
        silent_since = max(self._due_since, heard_at) if self._passage.seconds else self._due_since
        if not self._is_due():
            if self._has_sent and not self._passage.seconds:  # half a sentence
                self._restart_clock()
        elif not self._has_come(silent_since + self._delay):
            return
        elif self._is_repeatable():
            if self._passage.seconds:
                self._end_stall()
            elif HEDGING in enabled and _repeats.get(self._stream) is None:
                self._call_backup(max(0.0, heard_at - self._loop.time()) + BACKUP_DELAY)
                self._ask_again(partial(self._request, Passage()))

    def _is_repeatable(self) -> bool:
        """A new connection has the provider's options of now, which may name another voice."""
        is_unchanged = _options_of(self._provider) == self._options
        return is_unchanged and repeatable.may_ask_twice(self._provider)

    def _end_stall(self) -> None:
        rest, text = self._rest(), self._text
        # If only the provider's goodbye is late, to go on would say the end twice.
        per_word = (_briskest.get(self._provider) or _FASTER_THAN_ANY_VOICE) * _BRISKNESS_MARGIN
        is_short = self._passage.seconds < per_word * len(text.split())
        if rest.start == len(text) or not (is_short or self._passage.lacks_words(text)):
            return
        if self._has_backup():
            self._call_backup(wait=0)
        elif self._may_go_on(rest):
            self._ask_again(partial(self._request, rest))

    # Failure

    def note_error(self, error: Exception, recoverable: bool) -> bool:
        """Upstream itself retries a chunked request, and a streamed one that has no audio yet."""
        super().note_error(error, recoverable)
        if recoverable or isinstance(self._stream, tts.ChunkedStream):
            return recoverable
        if not (self._may_resume and self._passage.seconds) or self._has_backup():
            return False
        rest = self._rest()
        if rest.start == len(self._text) and self._has_all_text():
            self._start_second(_nothing())
        elif isinstance(error, APIError) and error.retryable and self._may_go_on(rest):
            logger.info("%s broke off; going on from that sentence", self._provider.label)
            self._start_second(self._request(rest, is_needed=True))
        else:
            return False
        self._take_over(cancel=False)
        return True

    def _rest(self) -> Passage:
        if isinstance(self._stream, tts.ChunkedStream):  # it starts over, as its retries do
            return Passage()
        return self._passage.rest(self._text)

    def _has_backup(self) -> bool:
        """Then the adapter's race goes on with that."""
        attempt = self._attempt
        return attempt is not None and attempt.request.health.has_backup_for(attempt.provider)

    def _may_go_on(self, rest: Passage) -> bool:
        """No sentence is begun a third time."""
        if self._attempt and self._attempt.request.has_resumed:
            return False
        is_stuck_on_it = _repeats.get(self._stream) and not rest.start
        allows_retries = self._stream._conn_options.max_retry > 0
        return allows_retries and not is_stuck_on_it and self._is_repeatable()

    # The second request

    async def _request(self, passage: Passage, *, is_needed: bool = False) -> None:
        first, channel, task = self._stream, self._channel, asyncio.current_task()
        await retire_connections(self._provider)
        second, began, serves = self._open(passage.start), self._loop.time(), is_needed
        held, overlap = list[tts.SynthesizedAudio](), self._passage.overlap(passage)
        if not is_needed:
            mute(second)
        async with second:
            try:
                async for audio in second:
                    passage.pass_on(audio.frame)
                    held.append(audio)
                    if not serves:
                        if task is not self._second:  # it has ignored its cancellation
                            return
                        if passage.seconds <= overlap and not audio.is_final:
                            continue  # it may be as slow as the first, at the same place
                        serves = True
                        self._take_over()
                        unmute(second)
                        vars(channel)["send_nowait"] = lambda _: None  # for the first's emitter
                        self._count(first, self._due_since, self._passage.seconds)
                    if self._attempt and self._passage.seconds:
                        self._attempt.request.has_resumed = True
                    while held:
                        aio.Chan.send_nowait(channel, held.pop(0))
            except asyncio.CancelledError:
                if not serves:
                    self._count(second, began, passage.seconds)
                raise

    def _open(self, start: int) -> _Stream:
        first, provider = self._stream, self._stream._tts
        # By its class: a wrapper on the object has already done its work on this text.
        cls, options = type(provider), first._conn_options
        second: _Stream
        if isinstance(first, tts.ChunkedStream):
            second = cls.synthesize(provider, first.input_text, conn_options=options)
            second._synthesize_task.add_done_callback(partial(_hide_if_failed, second))
        else:
            second = cls.stream(provider, conn_options=options)
            _share_input(first, second, start)
        vars(second).update({name: vars(first)[name] for name in _OPTIONS if name in vars(first)})
        _repeats.set(second, bool(self._passage.seconds))
        return second

    def _count(self, loser: _Stream, began: float, seconds: float) -> None:
        """In place of upstream's metrics, which would be missing, or have a `ttfb` of -1."""
        loser._current_attempt_has_error = True
        if isinstance(loser, tts.ChunkedStream) or loser._started_time:  # it has sent its text
            text, is_streamed = _text_of(loser), isinstance(loser, tts.SynthesizeStream)
            usage = partial(tts_usage, text, streamed=is_streamed, audio_duration=seconds)
            report_usage(self._provider, self._loop.time() - began, usage)


def _hide_if_failed(stream: tts.ChunkedStream, task: Task) -> None:
    """Muted, it would still report metrics."""
    if not task.cancelled() and task.exception():
        stream._current_attempt_has_error = True


async def _nothing() -> None:
    pass


def _options_of(provider: tts.TTS[Any]) -> dict[str, object]:
    return dict(getattr(getattr(provider, "_opts", None), "__dict__", {}))


def _text_of(stream: _Stream) -> str:
    if isinstance(stream, tts.ChunkedStream):
        return stream.input_text
    return "".join(item for item in stream._input_buffer if isinstance(item, str))


def _is_flushed(stream: tts.SynthesizeStream) -> bool:
    return stream._input_ch.closed or bool(stream._num_segments and not stream._mtc_text)


def _share_input(first: tts.SynthesizeStream, second: tts.SynthesizeStream, start: int) -> None:
    """Give the second stream the first's text from `start`, and whatever is yet to come."""
    channel = first._input_ch

    def send(item: Any) -> None:
        aio.Chan.send_nowait(channel, item)
        second.push_text(item) if isinstance(item, str) else second.flush()

    def close() -> None:
        aio.Chan.close(channel)
        second.end_input()

    second.push_text(_text_of(first)[start:])
    if channel.closed:
        second.end_input()
    elif _is_flushed(first):
        second.flush()
    vars(channel).update(send_nowait=send, close=close)


def _note_sent(self: tts.SynthesizeStream, *_: object, **__: object) -> None:
    if isinstance(watch := watch_of.get(self), _VoiceWatch):
        watch.note_sent()


def _note_flush(self: tts.SynthesizeStream, *_: object, **__: object) -> None:
    if isinstance(watch := watch_of.get(self), _VoiceWatch):
        watch.note_flush()


def plan(patch: Patch) -> None:
    patch.include(lifecycle.plan)
    patch.include(reply.plan)
    for streams in (tts.ChunkedStream, tts.SynthesizeStream):
        watch_streams(patch, streams, _VoiceWatch)
    patch.before(tts.SynthesizeStream, "_mark_started", _note_sent)
    patch.before(tts.SynthesizeStream, "flush", _note_flush)
