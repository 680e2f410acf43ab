"""What a call can have wrong with it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["script", "lost", "leaked", "error", "slow"]


@dataclass(frozen=True)
class Problem:
    kind: Kind
    text: str
    cause: BaseException | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def choices(wanted: str, known: Iterable[str]) -> str:
    """The end of a message about a name that matched nothing."""
    names = list(dict.fromkeys(known))
    if close := difflib.get_close_matches(wanted, names, n=1, cutoff=0.8):
        return f"did you mean {close[0]!r}?"
    return f"there were only: {', '.join(names)}" if names else "there were none"
