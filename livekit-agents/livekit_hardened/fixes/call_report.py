"""Defect: after a call, nothing says why its caller waited or went unanswered.

Guarantee: `call_report` lists the call's errors, failed tools, failovers, extra requests and
restarts, beside what `stall_watch` finds. It only watches. Affects: every supported release.
"""

from __future__ import annotations

from livekit.agents import APIStatusError, ErrorEvent, FunctionToolsExecutedEvent, llm
from livekit.agents.voice import agent_activity

from ..patching import Patch
from ..runtime import metrics
from ..session import lifecycle
from ..session.call import Call, current_claim
from ..session.record import ErrorReport, Record
from ..session.state import call_of


def _note_error(call: Call, event: ErrorEvent) -> None:
    details = event.error
    error = getattr(details, "error", details)  # an application may emit its own
    report = ErrorReport(
        type=getattr(details, "type", "error"),
        label=getattr(details, "label", type(event.source).__name__),
        error=type(error).__name__,
        status_code=error.status_code if isinstance(error, APIStatusError) else None,
        recoverable=getattr(details, "recoverable", True),
        created_at=event.created_at,
    )
    call.part(Record).errors.append(report)


def _note_tools(call: Call, event: FunctionToolsExecutedEvent) -> None:
    for output in event.function_call_outputs:
        if output and output.is_error:
            activity = call.session._activity
            tools = activity.tools if activity else []  # singly, since two may share a name
            is_known = any(output.name in llm.ToolContext([t]).function_tools for t in tools)
            # A name that the model made up may hold the caller's words.
            call.part(Record).failed_tools.append(output.name if is_known else "unknown")


def _running_call() -> Call | None:
    """That of the running task or, in a timer, of the reply that set it."""
    if claim := current_claim():
        return claim.call
    activity = agent_activity._AgentActivityContextVar.get(None)
    return call_of(activity.session) if activity else None


def _note_metric(metric: metrics.Metric, _: float, labels: metrics.Labels) -> None:
    if call := _running_call():
        record = call.part(Record)
        if metric is metrics.FAILOVERS:
            record.failovers.append(str(labels["provider"]))
        elif metric is metrics.EXTRA_REQUESTS:
            record.extra_requests.append(str(labels["kind"]))
        elif metric is metrics.LOOP_RESTARTS:
            record.restarts.append(str(labels["loop"]))


def plan(patch: Patch) -> None:
    lifecycle.on_event(patch, "error", _note_error)
    lifecycle.on_event(patch, "function_tools_executed", _note_tools)
    patch.assign(metrics, "sinks", (*metrics.sinks, _note_metric))
