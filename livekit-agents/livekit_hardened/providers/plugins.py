"""What the race and the watches both need to read from a provider's request, or say for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from livekit.agents.llm import ChatChunk
from livekit.agents.metrics.base import Metadata, TTSMetrics

from ..aio import internals
from ..aio.waiting import Task
from ..runtime.logs import guard


def report_usage(provider: Any, seconds: float, metrics: Callable[..., object]) -> None:
    """For a request that we have cancelled. `metrics` makes them from the common fields."""
    with guard("counting a cancelled request"):
        if usage := metrics(
            label=provider.label,
            request_id="",
            timestamp=time.time(),
            duration=seconds,
            metadata=Metadata(model_name=provider.model, model_provider=provider.provider),
        ):
            provider.emit("metrics_collected", usage)


def tts_usage(text: str, *, audio_duration: float = 0.0, **fields: Any) -> TTSMetrics:
    counts = {"characters_count": len(text), "audio_duration": audio_duration, **fields}
    return TTSMetrics(ttfb=fields["duration"], cancelled=True, **counts)


def has_content(chunk: ChatChunk) -> bool:
    return bool(chunk.delta and (chunk.delta.content or chunk.delta.tool_calls))


def awaited_by_plugin(task: Task) -> object:
    """A plugin that is receiving wakes up, so its task waits for something new."""
    awaited = internals.awaited_by(task)
    return internals.awaited_by(awaited) if isinstance(awaited, asyncio.Task) else awaited
