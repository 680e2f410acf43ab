"""Defect: one error, or a stream that ends early, ends a task that must last as long as the call.
The session stays open, and is deaf or mute.

Guarantee: the task runs again, with backoff. If it keeps failing and the call cannot go on without
it, the session closes with an unrecoverable error. Affects: every supported release.
"""

from ...patching import Patch
from . import loops_call, loops_room, loops_session, loops_stt, loops_worker


def plan(patch: Patch) -> None:
    for part in (loops_call, loops_stt, loops_session, loops_room, loops_worker):
        part.plan(patch)
