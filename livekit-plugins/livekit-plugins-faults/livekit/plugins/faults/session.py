"""An `AgentSession` that needs no keys and no network."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from livekit.agents import AgentSession

from .audio import AudioInput, AudioOutput
from .llm import LLM, ToolCall
from .script import Faults
from .stt import STT
from .tts import TTS
from .vad import VAD


def offline_session(
    faults: Faults, replies: Iterable[str | ToolCall] = (), **options: Any
) -> AgentSession[Any]:
    """A session on this plugin's providers and audio. `options` go to `AgentSession`."""
    session: AgentSession[Any] = AgentSession(**session_options(faults, replies, options))
    session.input.audio = AudioInput(faults)
    session.output.audio = AudioOutput(faults)
    return session


def session_options(
    faults: Faults, replies: Iterable[str | ToolCall], options: Mapping[str, Any]
) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "stt": STT(faults),
        "vad": VAD(faults),
        "llm": LLM(faults, replies),
        "tts": TTS(faults),
        "aec_warmup_duration": None,
        "turn_handling": {
            # Upstream's defaults for these two dial LiveKit Cloud.
            "turn_detection": "vad",
            "interruption": {"mode": "vad", "resume_false_interruption": False},
            "preemptive_generation": {"enabled": False},  # it would use up scripted replies
        },
    }
    turn_handling = defaults["turn_handling"] | options.get("turn_handling", {})
    return {**defaults, **options, "turn_handling": turn_handling}
