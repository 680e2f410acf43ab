"""Defect: `add` and `remove` bypass the outcome rules, so a failed call can read as a success.

Guarantee: at most one outcome tag, and a reason only while its outcome stands.
Affects: every supported release.
"""

from typing import Any

from livekit.agents.observability import Tagger

from ..patching import Original, Patch

_OPPOSITE = {"lk.success": "lk.fail", "lk.fail": "lk.success"}


def plan(patch: Patch) -> None:
    patch.require(Tagger, "_tags", "_outcome_reason")

    @patch.wrap(Tagger, "add")
    def add(original: Original, self: Tagger, tag: str, **kwargs: Any) -> None:
        reason = self._outcome_reason if tag in self._tags else None
        original(self, tag, **kwargs)
        if tag in _OPPOSITE:
            self._tags.pop(_OPPOSITE[tag], None)
            self._outcome_reason = reason

    @patch.wrap(Tagger, "remove")
    def remove(original: Original, self: Tagger, tag: str) -> None:
        original(self, tag)
        if self.outcome is None:
            self._outcome_reason = None
