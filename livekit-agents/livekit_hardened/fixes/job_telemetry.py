"""Defect: jobs that overlap under the thread executor export one another's records, and the first
to end shuts the exporters of all. An outcome arrives several times, or never.

Guarantee: each job's exporters take only its own records, and end with it.
Affects: 1.6.4 to 1.7.1.
"""

from __future__ import annotations

import logging
from contextvars import ContextVar
from typing import Any

from livekit.agents import JobContext, JobExecutorType, get_job_context, job
from livekit.agents.telemetry import traces

from ..patching import Original, Patch, attached
from ..runtime import telemetry
from ..runtime.budgets import EXIT_GRACE

_CLASSES = (
    *("BatchSpanProcessor", "BatchLogRecordProcessor", "_TraceLevelLoggingHandler"),
    *("_MetadataSpanProcessor", "_MetadataLogProcessor"),
)
_PER_RECORD = ("on_start", "on_end", "on_emit", "emit")

_setting_up: ContextVar[JobContext | None] = ContextVar("setting_up", default=None)
_processors = attached("processors", lambda _: list[_ForOneJob]())
_handlers = attached("handlers", lambda _: list[logging.Handler]())


def _thread_job() -> JobContext | None:
    context = get_job_context(required=False)
    return context if context and context.proc.executor_type == JobExecutorType.THREAD else None


class _ForOneJob:
    """A processor that ignores other jobs. A provider cannot drop one, so it lets go when done."""

    def __init__(self, processor: Any, context: JobContext) -> None:
        self._processor = processor
        self._context: JobContext | None = context

    def __getattr__(self, name: str) -> Any:
        if self._processor is None or (name in _PER_RECORD and _thread_job() is not self._context):
            return lambda *args, **kwargs: True
        return getattr(self._processor, name)

    def shutdown(self) -> None:
        processor, self._processor, self._context = self._processor, None, None
        if processor is not None:
            processor.shutdown()


def _setup_cloud_tracer(original: Original, *args: Any, **kwargs: Any) -> Any:
    token = _setting_up.set(_thread_job())
    try:
        return original(*args, **kwargs)
    finally:
        _setting_up.reset(token)


def _shutdown_telemetry(original: Original, *args: Any, **kwargs: Any) -> None:
    if (context := _thread_job()) is None:
        original(*args, **kwargs)
        return
    while handlers := _handlers(context):
        logging.getLogger().removeHandler(handlers.pop())
    telemetry.flush(EXIT_GRACE, *(processor.shutdown for processor in _processors(context)))


def _for_one_job(cls: Any) -> Any:
    def create(*args: Any, **kwargs: Any) -> Any:
        made, context = cls(*args, **kwargs), _setting_up.get()
        if context and isinstance(made, logging.Handler):
            made.addFilter(lambda _: _thread_job() is context)
            _handlers(context).append(made)
        elif context:
            made = _ForOneJob(made, context)
            _processors(context).append(made)
        return made

    return create


def plan(patch: Patch) -> None:
    for name in _CLASSES:
        patch.assign(traces, name, _for_one_job(getattr(traces, name)))
    patch.wrap(job, "_setup_cloud_tracer", _setup_cloud_tracer)
    patch.wrap(job, "_shutdown_telemetry", _shutdown_telemetry)
    patch.knows_body(job, "_shutdown_telemetry")
