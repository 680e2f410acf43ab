"""Defect: the session stamps `speech_id` in a handler of its own, so earlier handlers see None.

Guarantee: LLM and TTS metrics carry their turn's `speech_id` before any handler runs.
Affects: every supported release.
"""

from livekit.agents import llm, metrics, tts
from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from ..patching import Patch

_METRICS = (metrics.LLMMetrics, metrics.TTSMetrics)


def _stamp(self: object, event: str, *args: object, **_: object) -> None:
    if event == "metrics_collected" and (speech := _SpeechHandleContextVar.get(None)):
        for arg in args:
            if isinstance(arg, _METRICS) and arg.speech_id is None:
                arg.speech_id = speech.id


def plan(patch: Patch) -> None:
    for provider in (llm.LLM, tts.TTS):
        patch.before(provider, "emit", _stamp)
