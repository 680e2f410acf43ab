"""Tells the operator how a close went: one warning, error spans and counts."""

from __future__ import annotations

import asyncio
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from livekit.agents.telemetry import tracer
from opentelemetry import trace
from opentelemetry.metrics import get_meter_provider

from ..aio.ledger import Step
from ..aio.report import CloseReport, Location
from . import metrics
from .logs import logger

_KINDS_OF_WORK = (
    ("tool", re.compile(r"tool ")),
    ("callback", re.compile(r"shutdown callback |on_session_end$|entrypoint$")),
    ("hook", re.compile(r"\w+\.on_\w+$")),
    ("node", re.compile(r"\w+\.\w+_node$")),
)
_counted_as_cancelled = weakref.WeakSet[Step]()


def record_close(
    report: CloseReport, steps: Sequence[Step], started: float, parent: trace.Span, *, retry: bool
) -> None:
    """Record a close or retry that began at loop time `started` and attempted `steps`."""
    now = asyncio.get_running_loop().time()
    causes = _causes(steps, forced=report.forced)
    degraded = bool(causes) or (report.forced and not retry)
    metrics.CLOSES.record(now - started, reason=report.reason, degraded=degraded, retry=retry)
    if not degraded:
        return

    logger.warning(
        "%s: %s",
        "retried session close was degraded" if retry else "session close was degraded",
        "; ".join(str(step.report(now)) for step in causes) or "the drain budget ran out",
        exc_info=next((step.error for step in causes if step.error), None),
        extra={"reason": report.reason, "forced": report.forced, "complete": report.complete},
    )

    own_parent = getattr(parent, "name", None) != "session_close"  # upstream has one from 1.8.2
    if own_parent:
        context = trace.set_span_in_context(parent)
        parent = tracer.start_span("session_close", context, start_time=_wall_ns(started))
    for step in causes:
        metrics.DEGRADED_STEPS.record(step=step.name, outcome=step.outcome)
        record_step(step, "teardown_step", parent)
    if own_parent:
        parent.end()


def warn_of_slow_work(step: Step, seconds: float) -> None:
    place = f", at {step.location}" if step.location else ""
    logger.warning("%s is still running %.0f s into the close%s", step.name, seconds, place)


def record_step(step: Step, span_name: str, parent: trace.Span) -> None:
    """An error span for a step that did not end well."""
    now = asyncio.get_running_loop().time()
    report = step.report(now)
    _count_if_cancelled(step)
    span = tracer.start_span(
        span_name, trace.set_span_in_context(parent), start_time=_wall_ns(step.started)
    )
    span.set_attribute("lk.hardened.step", report.name)
    span.set_attribute("lk.hardened.outcome", report.outcome)
    span.set_attribute("lk.hardened.attempts", report.attempts)
    mark_as_error(span, f"{report.name}: {report.outcome}", report.error, report.location)
    span.end(_wall_ns(now if step.running else step.ended))


def mark_as_error(span: trace.Span, what: str, error: str | None, place: Location | None) -> None:
    if error:
        span.set_attribute("error.type", error)
    if place:
        span.set_attribute("code.file.path", place.file)
        span.set_attribute("code.line.number", place.line)
        span.set_attribute("code.function.name", place.function)
    span.set_status(trace.StatusCode.ERROR, what)


def _count_if_cancelled(step: Step) -> None:
    """Once, although work that ignores its cancellation is reported by each retry."""
    is_cancelled_work = step.target is None and step.outcome in ("cancelled", "stuck")
    if is_cancelled_work and step not in _counted_as_cancelled:
        _counted_as_cancelled.add(step)
        kinds = (kind for kind, names in _KINDS_OF_WORK if names.match(step.name))
        metrics.WORK_CANCELLED.record(kind=next(kinds, "other"))


def flush(seconds: float, *also: Callable[[], object]) -> None:
    """Export what is pending, blocking for at most `seconds`: the SDK does not keep to timeouts."""
    tracers = getattr(tracer, "_tracer_provider", None), trace.get_tracer_provider()
    providers = {id(p): p for p in (*tracers, get_meter_provider())}  # some cannot be hashed
    # One that the application has shut down has exported everything, and would only complain.
    live = [p for p in providers.values() if not getattr(p, "_shutdown", False)]
    flushes = [getattr(provider, "force_flush", None) for provider in live]
    threads = [threading.Thread(target=f, daemon=True) for f in (*flushes, *also) if f]
    ends = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, ends - time.monotonic()))


def _causes(steps: Sequence[Step], *, forced: bool) -> list[Step]:
    """The steps that best explain what went wrong."""
    bad = [step for step in steps if step.outcome != "ok"]
    slow = [step for step in steps if forced and step.location and not step.container]
    return [step for step in bad if step.error or not step.container] or slow or bad


def _wall_ns(loop_time: float) -> int:
    return time.time_ns() - int((asyncio.get_running_loop().time() - loop_time) * 1e9)
