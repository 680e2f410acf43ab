"""Defect: a job process exits without exporting the application's metrics, and nothing counts
failovers or failed calls.

Guarantee: our metrics reach OpenTelemetry's exporters before a job process exits, and the worker's
Prometheus port. See docs/monitoring.md. Affects: every supported release.
"""

from __future__ import annotations

import threading
from typing import Any

from livekit.agents.ipc.proc_client import _ProcClient

from ...patching import Original, Patch
from ...runtime import telemetry
from ...runtime.budgets import EXIT_GRACE
from . import calls, failovers, prometheus, zeros


def _run_job_loop(original: Original, self: _ProcClient, *args: Any, **kwargs: Any) -> None:
    try:
        original(self, *args, **kwargs)
    finally:
        # Last of all, so that a slow collector takes no time from the application's work.
        if threading.current_thread() is threading.main_thread():  # else the process lives on
            telemetry.flush(EXIT_GRACE)


def plan(patch: Patch) -> None:
    patch.wrap(_ProcClient, "run", _run_job_loop)
    for part in (calls, failovers, prometheus, zeros):
        part.plan(patch)
