"""Defect: a close waits for ever on a stuck tool, hook or provider, stops at the first error, and
cannot be retried. The `close` event is lost and resources leak.

Guarantee: see docs/teardown.md. Upstream's own close still runs, in its own order;
its waits are given up one by one only after a budget has run out.
Affects: every supported release.
"""

from ...patching import Patch
from ...session import playout
from . import entry, guards, streams, tool_results


def plan(patch: Patch) -> None:
    patch.include(playout.plan)
    for part in (entry, guards, streams, tool_results):
        part.plan(patch)
