"""What is particular to racing a TTS: when audio is due, and how each provider gets the text."""

from __future__ import annotations

import asyncio
import dataclasses
import sys
import weakref
from abc import abstractmethod
from contextvars import ContextVar
from typing import Any, cast

from livekit.agents import APIConnectionError, APIConnectOptions, metrics, tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.tts.stream_adapter import StreamAdapterWrapper
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT, TimedString
from livekit.agents.utils import aio

from ...patching import Patch, Slot, upstream_is_at_least
from ...providers import reply, voice_watch
from ...providers.attempt import Attempt, OutputDue, current_attempt, follow
from ...providers.audio import Audio, resampled, start_over
from ...providers.health import Health
from ...providers.passage import LETTER, SENTENCE_END, Passage
from ...providers.plugins import tts_usage
from ...providers.probe import start_probe
from ...providers.request import Request
from ...runtime.logs import guard

_Chunked = upstream.FallbackChunkedStream
_Streamed = upstream.FallbackSynthesizeStream

# On the stream of one sentence: how often the consumer has been given its opening.
_openings = Slot[int]("openings")
_MOST_OPENINGS = 2
# On an attempt. ElevenLabs' plugin, for one, ends its segment in a `finally`.
_ended_in_error = Slot[bool]("ended_in_error")
# On an attempt that is given a sentence at a time: the latest, timed from the end of the others.
_sentence_begun = Slot[TimedString]("sentence_begun")


class BrokeOff(APIConnectionError):
    """It has no `__cause__`, which would put the provider's words in its text."""

    def __init__(self) -> None:
        super().__init__("the TTS failed after its audio had begun", retryable=False)


class _Text(aio.Chan[Any]):
    """A provider's input, with its flushes. `tts_audio` mends those of upstream's own class."""


class Synthesis(Request[tts.SynthesizedAudio]):
    def __init__(self, health: Health, timeout: float, emitter: tts.AudioEmitter) -> None:
        super().__init__(health, timeout)
        self._emitter, self._now = emitter, asyncio.get_running_loop().time
        self._takes_frames = upstream_is_at_least("1.8.3")
        self._serving: list[Any] = []
        self._has_last_frame = False
        self._leader: Attempt | None = None

    @abstractmethod
    def _ask(self, attempt: Attempt) -> Audio: ...

    @abstractmethod
    def may_retry(self, attempt: Attempt, sentence: tts.ChunkedStream) -> bool:
        """Whether the provider may begin this sentence again, having died in the middle of it."""

    def is_whole(self) -> bool:
        """Whether the attempt that led has given all its audio, though it may then have failed."""
        # An adapter within this one ends its segment before it raises.
        is_cut = (leader := self._leader) and type(leader.error) is BrokeOff
        return self._has_last_frame and not (is_cut or _ended_in_error.get(leader))

    def _has_all_text(self) -> bool:
        return True

    def ask(self, attempt: Attempt) -> Audio:
        status = self.health.status(attempt.provider)
        if upstream_is_at_least("1.9.0"):  # which passes on a provider's notices, but no probe's
            if attempt.is_probe:
                upstream._in_recovery_probe.set(True)  # type: ignore[attr-defined, unused-ignore]
            else:
                self._serving.append(status)
                status.serving += 1
        audio = self._ask(attempt)
        rate = self.health.adapter.sample_rate
        return resampled(audio, rate) if status.needs_resampling else audio

    def close(self) -> None:
        self._leader = None  # or only the collector would free the streams
        while self._serving:
            self._serving.pop().serving -= 1

    def is_content(self, attempt: Attempt, output: tts.SynthesizedAudio) -> bool:
        return output.frame.samples_per_channel > 0

    async def begin_output(self, attempt: Attempt) -> None:
        self._leader = attempt
        if upstream_is_at_least("1.6.10"):
            self.health.adapter._active_instance = attempt.provider

    def deliver(self, output: tts.SynthesizedAudio) -> None:
        frame, self._has_last_frame = output.frame, output.is_final and self._has_all_text()
        self.plays_until = max(self.plays_until, self._now()) + frame.duration
        if words := frame.userdata.get(USERDATA_TIMED_TRANSCRIPT):
            self._emitter.push_timed_transcript(words)
        if self._takes_frames:
            self._emitter.push_frame(frame)
        else:
            self._emitter.push(frame.data.tobytes())


class ChunkedSynthesis(Synthesis):
    probe_field = "recovering_synthesize_task"

    def __init__(self, health: Health, stream: _Chunked, emitter: tts.AudioEmitter) -> None:
        super().__init__(health, stream._conn_options.timeout, emitter)
        self._stream = stream

    def _ask(self, attempt: Attempt) -> Audio:
        return self._stream._try_synthesize(tts=attempt.provider, recovering=attempt.is_probe)

    async def begin_output(self, attempt: Attempt) -> None:
        await super().begin_output(attempt)
        _count_opening(self._stream)
        if self.plays_until:
            await start_over(self._emitter)

    def may_start_over(self) -> bool:
        """Only for a consumer that allows retries, and so expects audio to begin again."""
        allows_retries = self._stream._conn_options.max_retry > 0
        return allows_retries and (_openings.get(self._stream) or 0) < _MOST_OPENINGS

    def may_retry(self, attempt: Attempt, sentence: tts.ChunkedStream) -> bool:
        return _count_opening(self._stream) <= _MOST_OPENINGS

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.TTSMetrics:
        return tts_usage(self._stream.input_text, streamed=False, **fields)

    def probe(self, provider: tts.TTS[Any]) -> None:
        start_probe(self, provider)


class StreamedSynthesis(Synthesis):
    probe_field = "recovering_stream_task"

    def __init__(self, health: Health, stream: _Streamed, emitter: tts.AudioEmitter) -> None:
        super().__init__(health, stream._conn_options.timeout, emitter)
        self._stream = stream
        self._text: list[str] = []
        self._flushes: list[object] = []
        """Upstream takes no text after one."""
        self._inputs: dict[Attempt, _Text] = {}
        self._passages: dict[Attempt, Passage] = {}
        self._passage = Passage()
        self._has_sentence = False
        self._to_probe: list[tts.TTS[Any]] = []
        self._resumes = voice_watch.RESUME in voice_watch.enabled and reply.is_in_reply()
        # Text goes straight on to the providers, with no task to wake for each word.
        self._source = cast(Any, stream._input_ch)
        while not self._source.empty():
            self._share(self._source.recv_nowait())
        self._source.send_nowait, self._source.close = self._share, self._end_text

    def _share(self, item: object) -> None:
        for text in self._inputs.values():
            text.send_nowait(item)
        if isinstance(item, str):
            self._text.append(item)
            if self._has_sentence or not SENTENCE_END.search("".join(self._text[-8:])):
                return
            self._has_sentence = True
        else:
            self._flushes.append(item)
        self._note_due()

    def _end_text(self) -> None:
        aio.Chan.close(self._source)
        for text in self._inputs.values():
            text.close()
        self._note_due()

    def _note_due(self) -> None:
        with guard("timing a request"):
            for attempt in self._inputs:
                attempt.observe()

    def _has_all_text(self) -> bool:
        return self._stream._input_ch.closed

    def _rest(self) -> Passage:
        return self._passage.rest("".join(self._text), _sentence_begun.get(self._leader))

    def is_whole(self) -> bool:
        is_all_said = self._has_all_text() and self._rest().start == sum(map(len, self._text))
        return is_all_said or super().is_whole()

    def may_start_over(self) -> bool:
        return self._resumes and not (self.has_resumed or self.is_whole())

    def may_pause(self, provider: tts.TTS[Any]) -> bool:
        """One that is given a sentence at a time may be a local model, at work on a long one."""
        return isinstance(provider, tts.StreamAdapter) or not provider.capabilities.streaming

    def _ask(self, attempt: Attempt) -> Audio:
        text, tokens = _Text(), self._text
        if self.plays_until and not attempt.is_probe:
            rest = self._passages[attempt] = self._rest()
            tokens = ["".join(tokens)[rest.start :]]
        for item in (*tokens, *self._flushes):
            text.send_nowait(item)
        if attempt.is_probe or self._has_all_text():
            text.close()
        if not attempt.is_probe:
            self._inputs[attempt] = text
            if self.output_due(attempt) > attempt.due:  # text came while its task was starting
                attempt.observe()
        retries = 0 if attempt.is_probe else self.health.adapter._max_retry_per_tts
        options: APIConnectOptions = dataclasses.replace(
            self._stream._conn_options, max_retry=retries
        )
        return self._stream._try_synthesize(
            tts=attempt.provider, input_ch=text, conn_options=options, recovering=attempt.is_probe
        )

    async def begin_output(self, attempt: Attempt) -> None:
        await super().begin_output(attempt)
        if attempt in self._passages:
            self._passage, self.has_resumed = self._passages[attempt], True
        # The adapter's time to first byte counts from the first text that any provider was sent.
        sent = [a.stream._started_time for a in self._inputs if a.stream and a.stream._started_time]
        if sent and upstream_is_at_least("1.6.5"):
            self._stream._started_time = min(self._stream._started_time or sent[0], *sent)

    def deliver(self, output: tts.SynthesizedAudio) -> None:
        self._passage.pass_on(output.frame)
        super().deliver(output)

    def may_retry(self, attempt: Attempt, sentence: tts.ChunkedStream) -> bool:
        self.has_resumed, resumed = True, self._passages.get(attempt)
        has_got_further = resumed is None or self._rest().start > resumed.start
        return has_got_further and _count_opening(sentence) < _MOST_OPENINGS

    def output_due(self, attempt: Attempt) -> OutputDue:
        """Until its text has ended, a provider may be waiting for more."""
        if self._has_all_text():
            return OutputDue.CERTAINLY
        if self.plays_until:
            return OutputDue.NO
        if self._flushes and any(map(LETTER.search, self._text)):
            return OutputDue.LIKELY
        if not self._has_sentence:
            return OutputDue.NO
        if (stream := attempt.stream) is None:
            return OutputDue.LIKELY
        # One that has read the text and sent none of it is collecting more. One that has not read
        # it is still connecting.
        is_busy = _has_sent_text(stream) or not stream._input_ch.empty() or attempt.is_retrying
        return OutputDue.LIKELY if is_busy else OutputDue.NO

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.TTSMetrics | None:
        stream: tts.SynthesizeStream | None = loser.stream
        if stream is None or not _has_sent_text(stream):
            return None
        return tts_usage(stream._pushed_text, streamed=True, **fields)

    def probe(self, provider: tts.TTS[Any]) -> None:
        """It has to wait for the text."""
        self._to_probe.append(provider)

    def close(self) -> None:
        super().close()
        del self._source.send_nowait, self._source.close
        self._inputs.clear()
        self._passages.clear()
        if self._text:
            for provider in self._to_probe:
                start_probe(self, provider)


def _has_sent_text(stream: tts.SynthesizeStream) -> bool:
    if isinstance(stream, StreamAdapterWrapper) and not upstream_is_at_least("1.6.5"):
        return bool(stream._pushed_text)  # it does not say, but sends each sentence at once
    return bool(stream._started_time)


def _count_opening(stream: tts.ChunkedStream) -> int:
    return _openings.set(stream, (_openings.get(stream) or 0) + 1)


# A provider's own retries each begin the sentence again. Each try has an emitter of its own.
_last_try: ContextVar[weakref.ref[tts.AudioEmitter] | None] = ContextVar("try", default=None)


def _note_try(self: tts.AudioEmitter, *_: object, **__: object) -> None:
    if current_attempt():
        _last_try.set(weakref.ref(self))


def _note_sent(self: tts.SynthesizeStream, *_: object, **__: object) -> None:
    """Audio may have become due, and the delay counts from then."""
    if (attempt := current_attempt()) and attempt.due is OutputDue.NO:
        attempt.observe()


def _note_sentence(self: tts.AudioEmitter, delta_text: Any, *_: object, **__: object) -> None:
    """It reaches the consumer only with its first audio, which a failed request never gives."""
    attempt = current_attempt()
    stream = attempt and attempt.stream
    if isinstance(stream, StreamAdapterWrapper) and self._dst_ch is stream._event_ch:
        _sentence_begun.set(attempt, delta_text)


def _note_end(self: tts.AudioEmitter, *_: object, **__: object) -> None:
    if sys.exc_info()[1] and (attempt := current_attempt()):
        _ended_in_error.set(attempt, True)


def _limit_retries(
    self: tts.ChunkedStream, api_error: Exception, recoverable: bool, *_: object, **__: object
) -> None:
    attempt, last_try = current_attempt(), _last_try.get()
    if not (recoverable and attempt and last_try and (emitter := last_try())):
        return
    request = attempt.request
    has_begun = not attempt.is_probe and emitter.pushed_duration() > 0
    if has_begun and isinstance(request, Synthesis):
        # The one repeat is better spent on a backup, if that gives any audio.
        has_backup = request.health.has_backup_for(attempt.provider)
        attempt.is_owed_retry = has_backup and request.may_start_over()
        if attempt.is_owed_retry or not request.may_retry(attempt, self):
            attempt.fail(api_error)


def plan(patch: Patch) -> None:
    patch.after(tts.SynthesizeStream, "_mark_started", _note_sent)
    patch.before(tts.AudioEmitter, "__init__", _note_try)
    patch.before(tts.AudioEmitter, "push_timed_transcript", _note_sentence)
    patch.before(tts.AudioEmitter, "end_segment", _note_end)
    patch.before(tts.AudioEmitter, "end_input", _note_end)
    patch.before(tts.ChunkedStream, "_emit_error", _limit_retries)
    follow(patch, tts.TTS, tts.ChunkedStream, tts.SynthesizeStream)
