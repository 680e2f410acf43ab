"""What a call that has ended has left behind."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterator
from typing import Any

from livekit.agents import AgentSession

from livekit_hardened import close_report

from ..script import Faults
from .problems import Problem, choices
from .tasks import Trace, name_of

# Upstream's own stages, which go wrong because a step inside them did.
_STAGES = ("close ", "drain ", "stop ")


def of_close(session: AgentSession[Any], followed: Collection[str]) -> Iterator[Problem]:
    """How the tools and hooks in `followed` ended is reported elsewhere."""
    if (report := close_report(session)) is None:
        return
    steps = [step for step in report.steps if not step.name.startswith(_STAGES)]
    if report.forced or report.slow:
        slow = [f"{s.name} at {s.location}" for s in steps if s.location and s.outcome != "failed"]
        waiting = f", waiting for {' and '.join(slow)}" if slow else ""
        yield Problem("slow", f"the close ran out of drain{waiting}")
    wrong = [step for step in report.steps if step.outcome not in ("ok", "running")]
    for step in [step for step in wrong if step in steps] or wrong:
        if step.name not in followed:
            error = f" ({step.error})" if step.error else ""
            place = f" at {step.location}" if step.location else ""
            yield Problem("error", f"in the close, {step.name}: {step.outcome}{error}{place}")


def leaked_tasks(tasks: Collection[asyncio.Task[Any]]) -> Iterator[Problem]:
    """Upstream's own share a line: one stuck tool holds up a dozen of them."""
    own = [task for task in tasks if not _is_upstreams(task)]
    for text in sorted(map(_describe, own)):
        yield Problem("leaked", text)
    if others := sorted({name_of(task) for task in tasks if task not in own}):
        yield Problem("leaked", f"tasks of livekit-agents: {', '.join(others)}")


def _is_upstreams(task: asyncio.Task[Any]) -> bool:
    trace = Trace.of_task(task)
    return any(step.module.startswith("livekit") for step in trace.steps) and not trace.own


def _describe(task: asyncio.Task[Any]) -> str:
    place = Trace.of_task(task).place
    return f"task {name_of(task)}" + (f", waiting at {place}" if place else "")


def unvisited_points(faults: Faults) -> Iterator[Problem]:
    for point in faults.unvisited:
        if faults.visits(point):
            advice = "every visit came before it was scripted"
        else:
            advice = choices(point, sorted(faults._visits))
        yield Problem("script", f"the scripted point {point!r} was never visited; {advice}")
    faults._unvisited.clear()
