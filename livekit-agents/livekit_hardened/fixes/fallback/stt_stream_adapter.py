"""Defect: `stt.StreamAdapter.recognize` retries and reports usage around a provider that does both.

Guarantee: usage is counted once, and `max_retry=2` means three attempts.
Affects: every supported release.
"""

import functools
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, NOT_GIVEN, stt

from ...patching import Patch


def plan(patch: Patch) -> None:
    @functools.wraps(stt.StreamAdapter.recognize)
    async def recognize(self: Any, buffer: Any, **request: Any) -> Any:
        try:
            return await self._recognize_impl(buffer, **(defaults | request))
        except Exception as error:
            self._emit_error(error, recoverable=False)
            raise

    defaults = {"language": NOT_GIVEN, "conn_options": DEFAULT_API_CONNECT_OPTIONS}
    patch.require(stt.StreamAdapter, "_recognize_impl", "_emit_error")
    patch.replace(stt.StreamAdapter, "recognize", recognize)
