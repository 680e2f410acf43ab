"""Defect: a TTS request that is accepted and never answered costs the caller a whole timeout.

Guarantee: a repeatable voice that is unusually silent is asked again, and the first to give audio
serves. See docs/failover.md. Affects: every supported release.
"""

from ..patching import Patch
from ..providers import voice_watch


def plan(patch: Patch) -> None:
    patch.include(voice_watch.plan)
    patch.on_commit(lambda: voice_watch.enabled.add(voice_watch.HEDGING))
