"""Offline providers for livekit-agents that hang, fail and recover on cue."""

import importlib
import logging
from typing import TYPE_CHECKING

from livekit.agents import Plugin

from .audio import AudioInput, AudioOutput, speech
from .llm import LLM, ToolCall
from .realtime import RealtimeModel
from .script import Faults
from .session import offline_session
from .stt import STT
from .toolset import Toolset
from .tts import TTS
from .vad import VAD
from .virtual_time import run

if TYPE_CHECKING:
    from .driver.call import Call as Call
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, since only it needs livekit-agents-hardened.
        if name == "Call":
            return importlib.import_module(".driver.call", __name__).Call
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.3.0"

__all__ = [
    "LLM",
    "STT",
    "TTS",
    "VAD",
    "AudioInput",
    "AudioOutput",
    "Faults",
    "RealtimeModel",
    "ToolCall",
    "Toolset",
    "offline_session",
    "run",
    "speech",
]


class _FaultsPlugin(Plugin):
    def __init__(self) -> None:
        super().__init__(__name__, __version__, __name__, logging.getLogger(__name__))


Plugin.register_plugin(_FaultsPlugin())
