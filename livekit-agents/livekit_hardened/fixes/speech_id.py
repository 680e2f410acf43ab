"""Defect: the session stamps `speech_id` in a handler of its own, so earlier handlers see None.

Guarantee: LLM and TTS metrics carry their turn's `speech_id` before any handler runs.
Affects: every supported release.
"""

from typing import Any

from livekit.agents import llm, metrics, tts
from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ..patching import Original, Patch


def _emit(original: Original, self: Any, event: str, *args: Any) -> None:
    if event == "metrics_collected" and (speech := _SpeechHandleContextVar.get(None)):
        for arg in args:
            if isinstance(arg, (metrics.LLMMetrics, metrics.TTSMetrics)) and arg.speech_id is None:
                arg.speech_id = speech.id
    original(self, event, *args)


def plan(patch: Patch) -> None:
    for provider in (llm.LLM, tts.TTS):
        patch.wrap(provider, "emit")(_emit)
