"""Probes: a copy of a real request, sent to a provider that is down. Its output is discarded."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from ..patching import Slot
from . import limits
from .attempt import Attempt
from .request import Request

_attempt = Slot[Attempt]("probe")


def start_probe(request: Request[Any], provider: Any) -> None:
    """One that has been silent for a timeout makes way, if its provider may be asked twice."""
    health, field = request.health, request.probe_field
    last = _attempt.get(getattr(health.status(provider), field, None))
    if last is not None and last.silence >= request.timeout and request.may_ask_twice(provider):
        health.make_way(provider, field)
    health.probe(provider, field, lambda: _probe(request, provider))


async def _probe(request: Request[Any], provider: Any) -> None:
    attempt = Attempt(request, provider, is_probe=True)
    attempt.begin()
    _attempt.set(attempt.task, attempt)
    has_content = False
    limit = limits.LAST_TIMEOUT * request.timeout
    timer = asyncio.get_running_loop().call_later(limit, _cancel, attempt)
    try:
        async with contextlib.aclosing(request.ask(attempt)) as outputs:
            async for output in outputs:
                attempt.note_output()
                has_content = has_content or request.is_content(attempt, output)
    finally:
        timer.cancel()
        _attempt.clear(attempt.task)
    if has_content:
        attempt.reporter.end_silence()
        attempt.reporter.served()


def _cancel(attempt: Attempt) -> None:
    attempt.task.cancel()
    attempt.request.health.background.finish_in_background(attempt.task, attempt.name)
