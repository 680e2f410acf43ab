"""How long a pause an STT may wait through, by design, before it gives its final transcript."""

from __future__ import annotations

from typing import Any

from livekit.agents.stt import STT

from .limits import TURN_LIMIT

# As LiveKit Inference and the official plugins name it, with the seconds in its unit.
_OPTIONS = {
    "endpointing": 0.001,
    "endpointing_ms": 0.001,
    "eot_timeout_ms": 0.001,
    "max_turn_silence": 0.001,
    "silence_duration_ms": 0.001,
    "turn_end_timeout_ms": 0.001,
    "end_of_utterance_silence_trigger": 1.0,
    "max_silence_duration_secs": 1.0,
    "vad_silence_threshold_secs": 1.0,
}
# These hold their transcript back until they think that the turn is over, in any session.
_TURN_MODELS = ("flux", "ink-2")


def turn_limit(provider: STT[Any], ends_turns: bool) -> float:
    options = {**vars(provider), **getattr(getattr(provider, "_opts", None), "__dict__", {})}
    for group in ("extra_kwargs", "server_vad", "turn_detection"):
        if isinstance(nested := options.get(group), dict):
            options |= nested
    for name, unit in _OPTIONS.items():
        if isinstance(value := options.get(name, options.get(f"_{name}")), (int, float)) and value:
            return value * unit
    is_turn_model = any(name in str(provider.model) for name in _TURN_MODELS)
    decides = ends_turns or is_turn_model or options.get("type") == "semantic_vad"
    return TURN_LIMIT if decides else 0.0
