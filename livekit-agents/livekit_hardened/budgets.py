"""Every time limit of a close and of a job's end, named once, with its reason."""

from dataclasses import dataclass

# Together they fit Kubernetes' 30 s grace period, with time left for shutdown callbacks.
DEFAULT_DRAIN = 20.0
DEFAULT_CLOSE = 5.0

# A goodbye that is really playing extends `drain`, but an endless one must not.
MAX_PLAYOUT_CREDIT = 60.0

# Added to `close`, so that a budget of 0 still delivers the close event. The contract allows 0.5.
SLACK = 0.25

# Of the time after `drain`: cancelled hooks get the first part to unwind, so that interrupted
# speech reaches the transcript; the last part is kept for cancelling whatever is still running.
UNWIND_SHARE, MAX_UNWIND = 0.1, 1.0
REAP_SHARE, MAX_REAP = 0.25, 0.5

# Upstream's own close gets most of that time; the rest is for what it did not reach.
UPSTREAM_SHARE = 0.7

# A forced close waits this share of its time, not upstream's 2 s, for a last transcript.
TRANSCRIPT_SHARE = 0.2

# A task that awaits aclose() while the close awaits it is let go after this long. It is less than
# the 5 s after which upstream cancels the reply of a tool that has not returned.
CIRCULAR_WAIT = 3.0

# How often a repeated action runs, such as looking for a circular wait.
REPEAT = 0.05

# Of `shutdown_process_timeout`: the end is kept for flushing telemetry and exiting, and leaving the
# room may hold the callbacks up for the first part.
EXIT_SHARE, MAX_EXIT = 0.25, 1.5
DISCONNECT_SHARE = 0.25
CALLBACK_UNWIND = 0.2

# When the worker's `drain_timeout` runs out on a job that is shutting down, the job has one more
# `shutdown_process_timeout`. The entrypoint is cancelled, and the sessions closed, by these parts.
HURRIED_ENTRYPOINT_SHARE = 0.15
HURRIED_SESSION_SHARE = 0.8

# Nothing kills a job that ended by itself, so upstream would wait for ever for its callbacks, tasks
# and threads. This is its default for `session_end_timeout`, which is used if it is longer.
UNASKED_PATIENCE = 300.0

# Once a job has delivered everything: how long a span export may take, and a task may ignore its
# cancellation. After a degraded shutdown, also the limit for clean-up in tasks and threads.
EXIT_GRACE = 5.0


def reaping_time(seconds: float) -> float:
    return min(seconds * REAP_SHARE, MAX_REAP)


@dataclass(frozen=True)
class TeardownBudget:
    """Seconds that a close may take. `math.inf` waits as upstream does."""

    drain: float = DEFAULT_DRAIN
    """How long the session's work may run on before it is cancelled."""
    close: float = DEFAULT_CLOSE
    """How long releasing its resources may take after that."""

    def __post_init__(self) -> None:
        for name, value in (("drain", self.drain), ("close", self.close)):
            if isinstance(value, bool) or not isinstance(value, (int, float)):
                raise TypeError(f"{name} must be a number of seconds, not {value!r}")
            if not value >= 0:
                raise ValueError(f"{name} must be seconds, 0 or more, or inf, not {value!r}")
