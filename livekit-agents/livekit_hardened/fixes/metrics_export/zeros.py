"""As a worker starts, it creates each series whose labels can be known by then."""

from __future__ import annotations

import os
from typing import Any, get_args

from livekit.agents import AgentServer, CloseReason, JobExecutorType

from ...aio.report import Outcome
from ...patching import Patch
from ...runtime import metrics
from ...runtime.logs import logger
from ...session.stall import Cause
from .prometheus import DIRECTORY

LOOPS = (
    *("stt", "stt_events", "vad", "turn_detector", "interruption_detector", "scheduler"),
    *("audio_input", "video_input", "room_input", "room_audio_output", "room_transcripts"),
    *("background_audio", "avatar", "worker_load"),
)


def _start_at_zero() -> None:
    for metric in (metrics.CALLS, metrics.DEAD_AIR, metrics.UNANSWERED_TURNS):
        metric.start_at_zero()
    metrics.FAILED_CALLS.start_at_zero(cause=("error", "outage", "crash", "killed"))
    metrics.STALLS.start_at_zero(cause=get_args(Cause))
    metrics.LOOP_RESTARTS.start_at_zero(loop=LOOPS)
    metrics.EXTRA_REQUESTS.start_at_zero(kind=("llm", "tts", "stt"))
    metrics.WORK_CANCELLED.start_at_zero(kind=("tool", "hook", "node", "callback", "other"))
    metrics.DEGRADED_STEPS.start_at_zero(outcome=get_args(Outcome))
    reasons = [reason.value for reason in CloseReason]
    metrics.CLOSES.start_at_zero(reason=reasons, degraded=(False, True), retry=(False,))


def _run(self: AgentServer, *_: Any, **__: Any) -> None:
    has_directory = self._prometheus_multiproc_dir or os.environ.get(DIRECTORY)
    in_processes = self._job_executor_type == JobExecutorType.PROCESS
    if self._prometheus_port is not None and in_processes and not has_directory:
        # Zeros that no job can add to would pass for good health.
        logger.info("set prometheus_multiproc_dir to see the jobs' lk_hardened_* metrics")
    else:
        self.on("worker_started", _start_at_zero)  # by then it has emptied the directory


def plan(patch: Patch) -> None:
    patch.before(AgentServer, "run", _run)
