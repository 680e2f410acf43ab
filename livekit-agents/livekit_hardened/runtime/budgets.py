"""Every time limit of a close and of a job's end, named once, with its reason."""

import math
from dataclasses import dataclass

# Together they fit Kubernetes' 30 s grace period, with time left for shutdown callbacks.
DEFAULT_DRAIN = 20.0
DEFAULT_CLOSE = 5.0
# In a job, stock allows the time until the room ends, often 20 s, and then 60 s.
DEFAULT_FINISH = 120.0

# Work that has held a close up for this long gets a warning.
SLOW_WORK = 20.0

# How often a close that is waiting looks at what it is waiting for, and how often while that is
# neither work nor speech, as in a healthy close's wait for a last transcript.
LOOK_EVERY, IDLE_LOOK_EVERY = 0.25, 1.0
# A look that comes this long after the last was kept waiting by code that blocks, such as a tool's.
BLOCKED_LOOP = 2.0

# A timer may fire this much before its time.
TIMER_ERROR = 0.002

# A goodbye that is really playing extends a `drain` that the user has set, but not for ever.
MAX_PLAYOUT_CREDIT = 60.0

# Added to `close`, so that a budget of 0 still delivers the close event. The docs allow 0.5.
SLACK = 0.25

# Of the time after `drain`: cancelled hooks get the first part to unwind, so that interrupted
# speech reaches the transcript; the last part is kept for cancelling whatever is still running.
UNWIND_SHARE, MAX_UNWIND = 0.1, 1.0
REAP_SHARE, MAX_REAP = 0.25, 0.5
# Speech that a hook begins after that is ended if it has not moved for this long.
UNWIND_AGAIN = 0.5

# Before the last tasks are cancelled: enough for a release that has only just begun.
LAST_CHANCE = 0.03

# Upstream's own close gets most of that time; the rest is for what it did not reach.
UPSTREAM_SHARE = 0.7

# A forced close waits this share of its time, not upstream's 2 s, for a last transcript.
TRANSCRIPT_SHARE = 0.2

# A task that awaits aclose() while the close awaits it is let go after this long. It is less than
# the 5 s after which upstream cancels the reply of a tool that has not returned.
CIRCULAR_WAIT = 3.0

# How often a repeated action runs, such as looking for a circular wait.
REPEAT = 0.05

# The worker waits this much longer than `shutdown_process_timeout`, all of which is the callbacks'
# and the threads', so that a job can name what was cut short, flush its telemetry and exit.
EXIT_TIME = 1.5
CALLBACK_UNWIND = 0.2
# Of that time: for releasing a session that was still closing beside the callbacks.
LAST_CLOSE = 0.5
# Of `shutdown_process_timeout`: how long leaving the room may hold the callbacks up.
DISCONNECT_SHARE = 0.25
# Of `session_end_timeout`: how long a cancelled `on_session_end` may hold the report up.
SESSION_END_UNWIND_SHARE = 0.1

# When the worker's `drain_timeout` runs out on a job that is shutting down, the job has one more
# `shutdown_process_timeout`. By these parts of it the entrypoint is cancelled, the sessions' work
# is cancelled, and the sessions have closed.
HURRIED_ENTRYPOINT_SHARE = 0.15
HURRIED_WORK_SHARE = 0.6
HURRIED_SESSION_SHARE = 0.8

# Nothing kills a job that ended by itself, so upstream would wait for ever for its callbacks, tasks
# and threads. This is its default for `session_end_timeout`, which is used if it is longer.
UNASKED_PATIENCE = 300.0

# Once a job has delivered everything: how long a span export may take.
EXIT_GRACE = 5.0


def reaping_time(seconds: float) -> float:
    return min(seconds * REAP_SHARE, MAX_REAP)


class _Unset(float):
    """A default, as opposed to the same number given by the user."""


@dataclass(frozen=True)
class TeardownBudget:
    """Seconds that a close may take. `math.inf` waits as upstream does."""

    drain: float = _Unset(DEFAULT_DRAIN)
    """How long the close waits for providers and devices, apart from the application's work."""
    close: float = DEFAULT_CLOSE
    """How long releasing its resources may take after that."""
    finish: float = _Unset(DEFAULT_FINISH)
    """How long, from the start of the close, that work may take. If `drain` is given, that."""

    def __post_init__(self) -> None:
        for name in ("drain", "close", "finish"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, (int, float)):
                raise TypeError(f"{name} must be a number of seconds, not {value!r}")
            if not value >= 0:
                raise ValueError(f"{name} must be seconds, 0 or more, or inf, not {value!r}")
        if ends_with_drain(self):
            object.__setattr__(self, "finish", _Unset(self.drain))


def ends_with_drain(budget: TeardownBudget) -> bool:
    """The user gave `drain` and no `finish`, and so wants it to bound their own work too."""
    return isinstance(budget.finish, _Unset) and not isinstance(budget.drain, _Unset)


def finish_in_job(budget: TeardownBudget, upstream_allows: float) -> float:
    """How long work may take once its job has begun to close the session."""
    given = [s for s in (budget.drain, budget.finish) if not isinstance(s, _Unset) and s < math.inf]
    return max([upstream_allows, *given])
