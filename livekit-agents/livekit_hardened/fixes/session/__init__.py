"""Defect: a close waits for ever on a stuck tool, hook or provider, stops at the first error, and
cannot be retried. The `close` event is lost and resources leak.

Guarantee: the contract in docs/teardown.md. Upstream's own close still runs, in its own order;
its waits are given up one by one only after the drain budget has run out.
Affects: every supported release.
"""

from ...patching import Patch


def plan(patch: Patch) -> None:
    # Imported here, so that other fixes can use `call` and `ownership` if these fail to load.
    from . import guards, lifecycle, ownership, playout, streams

    for part in (lifecycle, guards, ownership, streams, playout):
        part.plan(patch)
