"""Defect: when a TTS stalls or drops in mid-reply, the rest of the reply is never said.

Guarantee: it goes on from the broken sentence, with an adapter's backup or on the same repeatable
provider. See docs/failover.md. Affects: every supported release.
"""

from ..patching import Patch
from ..providers import voice_watch


def plan(patch: Patch) -> None:
    patch.include(voice_watch.plan)
    patch.on_commit(lambda: voice_watch.enabled.add(voice_watch.RESUME))
