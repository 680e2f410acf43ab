"""Defect: a hook, callback or task that hangs or raises at the end of a job loses the rest of its
shutdown, or keeps its process alive. A crashed job is reported as a success.

Guarantee: every session's `close`, `on_session_end`, the report and every shutdown callback are
delivered before the worker would kill the job, and the process exits. See docs/deploying.md.
Affects: every supported release.
"""

from ...patching import Patch
from . import exiting, runner, supervisor


def plan(patch: Patch) -> None:
    for part in (runner, supervisor, exiting):
        part.plan(patch)
