"""Defect: `stt.StreamAdapter.recognize` retries and reports usage around a provider that does both.

Guarantee: usage is counted once, and `max_retry=2` means three attempts.
Affects: every supported release.
"""

from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, NOT_GIVEN, stt, utils

from ..patching import Patch

_DEFAULTS = {"language": NOT_GIVEN, "conn_options": DEFAULT_API_CONNECT_OPTIONS}


async def _recognize(
    self: stt.StreamAdapter, buffer: utils.AudioBuffer, **request: Any
) -> stt.SpeechEvent:
    try:
        return await self._recognize_impl(buffer, **{**_DEFAULTS, **request})
    except Exception as error:
        self._emit_error(error, recoverable=False)
        raise


def plan(patch: Patch) -> None:
    patch.awaits(stt.StreamAdapter, "_recognize_impl", ..., **_DEFAULTS)
    patch.uses(stt.StreamAdapter, "_recognize_impl", "recognize")
    patch.calls(stt.StreamAdapter, "_emit_error", ..., recoverable=False)
    patch.replace(stt.StreamAdapter, "recognize", _recognize)
