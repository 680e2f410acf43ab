"""The state of each fix in this process."""

from dataclasses import dataclass
from typing import Literal

State = Literal["active", "already upstream", "disabled", "unavailable"]


@dataclass(frozen=True)
class FixStatus:
    name: str
    state: State
    reason: str
    needed: bool = True
    """False where this release has no such defect, or the fix is not offered for it."""


states: dict[str, FixStatus] = {}
"""By name. The registry fills it as upstream is imported."""
