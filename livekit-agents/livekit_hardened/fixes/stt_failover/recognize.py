"""The STT adapter's `recognize()`, as a race."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from livekit.agents import metrics, stt, utils
from livekit.agents.stt import fallback_adapter as upstream

from ...patching import Patch, upstream_is_at_least
from ...providers.attempt import Attempt, follow
from ...providers.health import Adapters, Health
from ...providers.probe import start_probe
from ...providers.race import Race
from ...providers.request import Request
from .batch import may_make_up_words

_Adapter = upstream.FallbackAdapter
# Models such as Whisper make up words for a sound of up to 1 s, which may be a cough. A VAD adds
# about as much again of silence around it.
_SHORT_SOUND = 2.1


class _Recognition(Request[stt.SpeechEvent]):
    probe_field = "recovering_recognize_task"
    result: stt.SpeechEvent

    def __init__(self, health: Health, audio: utils.AudioBuffer, options: dict[str, Any]) -> None:
        super().__init__(health, health.adapter._attempt_timeout)
        self._audio, self._options = audio, options

    async def ask(self, attempt: Attempt) -> AsyncGenerator[stt.SpeechEvent, None]:
        yield await self.health.adapter._try_recognize(
            stt=attempt.provider, buffer=self._audio, recovering=attempt.is_probe, **self._options
        )

    def is_content(self, attempt: Attempt, output: stt.SpeechEvent) -> bool:
        """Any transcript is an answer, but a backup's doubtful one waits for those asked first."""
        if attempt.is_probe or not attempt.is_raced:
            return True
        if may_make_up_words(attempt.provider) and self._seconds() <= _SHORT_SOUND:
            return False
        return any(alternative.text.strip() for alternative in output.alternatives)

    async def begin_output(self, attempt: Attempt) -> None:
        if upstream_is_at_least("1.6.10"):
            self.health.adapter._active_instance = attempt.provider

    def deliver(self, output: stt.SpeechEvent) -> None:
        self.result = output

    def usage_of(self, loser: Attempt, **fields: Any) -> metrics.STTMetrics:
        return metrics.STTMetrics(audio_duration=self._seconds(), streamed=False, **fields)

    def probe(self, provider: stt.STT[Any]) -> None:
        start_probe(self, provider)

    def _seconds(self) -> float:
        return utils.audio.calculate_audio_duration(self._audio)


def plan(patch: Patch, adapters: Adapters) -> None:
    async def recognize(self: _Adapter, buffer: utils.AudioBuffer, **options: Any) -> Any:
        request = _Recognition(adapters.health(self), buffer, options)
        await Race(request).run()
        return request.result

    patch.knows_body(_Adapter, "_try_recovery")
    patch.replace(_Adapter, "_recognize_impl", recognize)
    follow(patch, stt.STT)
