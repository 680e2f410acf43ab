"""What a healthy STT waits for before it gives a final transcript."""

from __future__ import annotations

import re
from typing import Any

from livekit.agents.stt import STT, RecognizeStream

from ...patching import upstream_is_at_least
from .limits import TURN_LIMIT

# As LiveKit Inference and the official plugins name it.
_OPTIONS = (
    "eot_timeout_ms",
    "turn_end_timeout_ms",
    "max_turn_silence",
    "min_turn_silence",
    "max_endpoint_delay_ms",
    "segmentation_silence_timeout_ms",
    "end_of_utterance_silence_trigger",
    "max_silence_duration_secs",
    "vad_silence_threshold_secs",
    "silence_duration_ms",
    "endpointing_ms",
    "endpointing",
)
_FIELDS = [field for name in _OPTIONS for field in (name, f"_{name}")]
# These hold their transcript back until they think that the turn is over, in any session.
_TURN_MODELS = re.compile("flux|ink-2")


def turn_limit(provider: STT[Any], ends_turns: bool) -> float:
    """How long a pause it may wait through."""
    options = vars(provider).copy()
    for group in ("_opts", "_config", "_params", "extra_kwargs", "server_vad", "turn_detection"):
        if nested := options.get(group):
            options |= nested if isinstance(nested, dict) else getattr(nested, "__dict__", {})
    for name in filter(options.get, _FIELDS):
        if isinstance(value := options[name], (int, float)):
            is_ms = name.endswith("_ms") or value >= 10  # a name without a unit has either
            return value / 1000 if is_ms else value
    is_turn_model = _TURN_MODELS.search(str(provider.model))
    decides = ends_turns or is_turn_model or options.get("type") == "semantic_vad"
    return TURN_LIMIT if decides else 0.0


def needs_flush(stream: RecognizeStream) -> bool:
    if upstream_is_at_least("1.9.0"):
        return bool(stream.manual_flush)  # type: ignore[attr-defined, unused-ignore]
    return upstream_is_at_least("1.8.9") and stream._stt.capabilities.manual_flush
