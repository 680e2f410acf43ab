"""Defect: a tool, hook, provider or output that hangs leaves the caller in silence, and neither
the operator nor the application is told.

Guarantee: one warning, span and `Stall` that name the cause, as docs/outages.md describes, and each
turn's dead air in a histogram. It only watches. Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from livekit.agents import AgentSession
from livekit.agents.telemetry import tracer

from ..aio.waiting import Task
from ..patching import Patch
from ..runtime import metrics
from ..runtime.logs import guard, logger
from ..runtime.telemetry import mark_as_error
from ..session import lifecycle, silence
from ..session.call import Call
from ..session.stall import Stall
from ..session.state import state_of

_running: set[Task] = set()
"""Async callbacks, which the loop holds only weakly. They are the application's: none is ended."""


def _watch(call: Call) -> None:
    silence.start(call).on_stall = partial(_report, call.session)


def _report(session: AgentSession[Any], stall: Stall) -> None:
    logger.warning("%s", stall, extra={"cause": stall.cause})
    metrics.STALLS.record(cause=stall.cause)
    with guard("tracing a stall"):
        _add_span(session, stall)
    for callback in tuple(state_of(session).stall_callbacks):
        _call(callback, stall)


def _add_span(session: AgentSession[Any], stall: Stall) -> None:
    began = time.time_ns() - int(stall.duration * 1e9)
    span = tracer.start_span("stall", session._root_span_context, start_time=began)
    span.set_attribute("lk.hardened.cause", stall.cause)
    span.set_attribute("lk.hardened.waiting_for", stall.name)
    mark_as_error(span, stall.name, stall.error, stall.location)
    span.end()


def _call(callback: Callable[[Stall], object], stall: Stall) -> None:
    try:
        result = callback(stall)
    except (Exception, asyncio.CancelledError):
        logger.exception("an on_stall callback raised")
        return
    if isinstance(result, Coroutine):
        task = asyncio.create_task(result, name="on_stall callback")
        _running.add(task)
        task.add_done_callback(_note_end)


def _note_end(task: Task) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("an on_stall callback raised", exc_info=error)


def plan(patch: Patch) -> None:
    patch.include(silence.plan)
    lifecycle.on_start(patch, _watch)
