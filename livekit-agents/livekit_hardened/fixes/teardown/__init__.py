"""Defect: a close waits for ever on a stuck tool, hook or provider, stops at the first error, and
cannot be retried. The `close` event is lost and resources leak.

Guarantee: see docs/teardown.md. Upstream's own close still runs, in its own order;
its waits are given up one by one only after a budget has run out.
Affects: every supported release.
"""

from ...call import ownership, playout
from ...patching import Patch
from . import activities, guards, lifecycle, releases, resources, streams, tool_results, work


def plan(patch: Patch) -> None:
    patch.include(ownership.plan)
    patch.include(playout.plan)
    for part in (lifecycle, guards, activities, resources, releases, streams, tool_results, work):
        part.plan(patch)
