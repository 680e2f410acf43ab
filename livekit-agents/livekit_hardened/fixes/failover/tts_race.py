"""What is particular to racing a TTS: when audio is owed, and how each provider gets the text."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

from livekit.agents import metrics, tts
from livekit.agents.tts import fallback_adapter as upstream
from livekit.agents.tts.stream_adapter import StreamAdapterWrapper
from livekit.agents.utils import aio

from ...patching import Patch
from ...providers.attempt import Attempt, Debt, follow_streams
from ...providers.health import Health
from ...providers.race import Race
from ...seams import upstream_is_at_least

_Audio = AsyncGenerator[tts.SynthesizedAudio, None]
_Request = Callable[..., _Audio]

_WORD = re.compile(r"\w")
# A tokenizer knows that a sentence has ended only when the next one begins.
_WHOLE_SENTENCE = re.compile(r"[.!?\u2026\u061f\u0964]\W?\s+\S|[\u3002\uff01\uff1f]\s*\S")


class _Race(Race[tts.SynthesizedAudio]):
    def __init__(self, health: Health, timeout: float, *, is_probe: bool) -> None:
        super().__init__(health, timeout, is_probe=is_probe)
        self._plays_until = 0.0
        """The loop time at which the audio given so far would have been played."""
        self._serving: list[Any] = []

    def ask(self, request: _Request, in_turn: tts.TTS[Any], provider: tts.TTS[Any]) -> _Audio:
        """`request` has upstream's arguments for the provider whose turn it is."""
        if upstream_is_at_least("1.9.0"):  # or the adapter would not pass the provider's notices on
            self._serving.append(status := self.health.status(provider))
            status.serving += 1
        return request(tts=provider)

    async def aclose(self) -> None:
        while self._serving:
            self._serving.pop().serving -= 1
        await super().aclose()

    def is_content(self, output: tts.SynthesizedAudio) -> bool:
        return output.frame.samples_per_channel > 0

    def note_output(self, output: tts.SynthesizedAudio, now: float) -> None:
        self._plays_until = max(self._plays_until, now) + output.frame.duration

    def note_winner(self, winner: Attempt) -> None:
        if upstream_is_at_least("1.6.10"):
            self.health.adapter._active_instance = winner.provider

    def debt(self, attempt: Attempt) -> Debt:
        """While its audio is ahead of the caller, a provider may be pacing itself."""
        ahead = asyncio.get_running_loop().time() < self._plays_until
        return Debt.NONE if ahead else Debt.CERTAIN


def _usage(text: str, **fields: Any) -> metrics.TTSMetrics:
    return metrics.TTSMetrics(
        ttfb=-1.0,
        audio_duration=0.0,
        cancelled=True,
        characters_count=len(text),
        **fields,
    )


def _has_sent_text(stream: tts.SynthesizeStream) -> bool:
    if isinstance(stream, StreamAdapterWrapper) and not upstream_is_at_least("1.6.5"):
        return bool(stream._pushed_text)  # it does not say, but sends each sentence at once
    return bool(stream._started_time)


class ChunkedRace(_Race):
    def __init__(
        self, stream: upstream.FallbackChunkedStream, health: Health, *, is_probe: bool
    ) -> None:
        super().__init__(health, stream._conn_options.timeout, is_probe=is_probe)
        self._text = stream.input_text

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.TTSMetrics:
        return _usage(self._text, streamed=False, **fields)


class StreamedRace(_Race):
    def __init__(
        self, stream: upstream.FallbackSynthesizeStream, health: Health, *, is_probe: bool
    ) -> None:
        super().__init__(health, stream._conn_options.timeout, is_probe=is_probe)
        self._stream = stream
        self._shared: dict[aio.Chan[Any], int] = {}
        """The channels that upstream does not feed, and how much of the input each has had."""

    def ask(self, request: _Request, in_turn: tts.TTS[Any], provider: tts.TTS[Any]) -> _Audio:
        if provider is in_turn:
            return super().ask(request, in_turn, provider)
        text = aio.Chan[Any]()
        audio = super().ask(lambda **to: request(input_ch=text, **to), in_turn, provider)
        self._shared[text] = text.qsize()  # `tts_audio` queues what upstream has read so far
        self.share_text()
        return audio

    def share_text(self) -> None:
        given = self._stream._input_buffer
        for text, count in self._shared.items():
            for item in given[count:]:
                text.send_nowait(item)
            self._shared[text] = len(given)
            if self._stream._input_ended:
                text.close()

    def note_winner(self, winner: Attempt) -> None:
        super().note_winner(winner)
        # The adapter's time to first byte counts from the first text that any provider was sent.
        sent = [
            a.stream._started_time for a in self.attempts if a.stream and a.stream._started_time
        ]
        if sent and upstream_is_at_least("1.6.5"):
            self._stream._started_time = min(sent)

    def debt(self, attempt: Attempt) -> Debt:
        """Until its text has ended, a provider may be waiting for more."""
        stream: tts.SynthesizeStream = attempt.stream or self._stream
        if stream._input_ended:
            return super().debt(attempt)
        if self._plays_until:
            return Debt.NONE
        if any(_WORD.search(text) for text in stream._mtc_pending_texts):  # those flushed
            return Debt.LIKELY
        # One that has read the text and sent none of it is collecting more. One that has not read
        # it is still connecting.
        if _has_sent_text(stream) or not stream._input_ch.empty() or attempt.errored:
            return Debt.LIKELY if _WHOLE_SENTENCE.search(stream._pushed_text) else Debt.NONE
        return Debt.NONE

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.TTSMetrics | None:
        stream: tts.SynthesizeStream | None = loser.stream
        if stream is None or not _has_sent_text(stream):
            return None
        return _usage(stream._pushed_text, streamed=True, **fields)


def plan(patch: Patch) -> None:
    patch.require(metrics.TTSMetrics, "ttfb", "audio_duration", "characters_count", "streamed")
    patch.require(tts.SynthesizeStream, "_input_buffer", "_input_ch", "_input_ended")
    patch.require(tts.SynthesizeStream, "_mtc_pending_texts", "_pushed_text", "_started_time")
    patch.uses(upstream.FallbackSynthesizeStream, "_run", "input_ch")
    patch.uses(upstream.FallbackSynthesizeStream, "_try_synthesize", "input_ch")
    if upstream_is_at_least("1.6.10"):
        patch.require(upstream.FallbackAdapter, "_active_instance")
    if upstream_is_at_least("1.9.0"):
        patch.require(upstream._TTSStatus, "serving")
    follow_streams(patch, tts.ChunkedStream, "_synthesize_task")
    follow_streams(patch, tts.SynthesizeStream, "_task")
