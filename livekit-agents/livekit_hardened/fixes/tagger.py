"""Defect: `add` and `remove` bypass the outcome rules, so a failed call can read as a success.

Guarantee: at most one outcome tag, and a reason only while its outcome stands.
Affects: every supported release. 1.9.0 keeps one outcome, but adding it again drops its reason.
"""

from typing import Any

from livekit.agents.observability import Tagger

from ..patching import Original, Patch

_OPPOSITE = {"lk.success": "lk.fail", "lk.fail": "lk.success"}


def _add(original: Original, self: Tagger, tag: str, *args: Any, **kwargs: Any) -> Any:
    reason = self._outcome_reason if tag in self._tags else None
    result = original(self, tag, *args, **kwargs)
    if tag in _OPPOSITE:
        self._tags.pop(_OPPOSITE[tag], None)
        self._outcome_reason = reason
    return result


def _drop_stale_reason(self: Tagger, *_: object, **__: object) -> None:
    if self.outcome is None:
        self._outcome_reason = None


def plan(patch: Patch) -> None:
    patch.uses(Tagger, None, *_OPPOSITE)
    patch.wrap(Tagger, "add", _add)
    patch.after(Tagger, "remove", _drop_stale_reason)
