"""Defect: one error, or a stream that ends early, ends a task that must last as long as the call.
The session stays open, and is deaf or mute.

Guarantee: the task runs again, with backoff. If it keeps failing and the call needs it, that is an
unrecoverable error, and a session that cannot speak closes. Affects: every supported release.
"""

from ...patching import Patch
from . import room, session, transcribing, worker


def plan(patch: Patch) -> None:
    for part in (transcribing, session, room, worker):
        part.plan(patch)
