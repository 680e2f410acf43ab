"""What a call can have wrong with it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["script", "lost", "leaked", "error", "slow", "unanswered", "dead air"]


@dataclass(frozen=True)
class Problem:
    kind: Kind
    text: str
    cause: BaseException | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class CallIsOver(AssertionError):
    """The script has a turn for someone who has nobody left to talk to."""


def choices(wanted: str, known: Iterable[str]) -> str:
    """The end of a message about a name that matched nothing."""
    names = list(dict.fromkeys(known))
    if close := difflib.get_close_matches(wanted, names, n=1, cutoff=0.8):
        return f"did you mean {close[0]!r}?"
    return f"there were only: {', '.join(names)}" if names else "there were none"


class Problems:
    """Those of one call, each once, in the order that they were found."""

    def __init__(self, allow: Iterable[str]) -> None:
        self.found: dict[Problem, None] = {}
        self._allow = list(allow)

    def add(self, *problems: Problem) -> None:
        self.found.update(dict.fromkeys(problems))

    def unallowed(self, kind: Kind | None = None) -> list[Problem]:
        """A mistake in the script comes first, since it may explain the others."""
        problems = [problem for problem in self.found if kind in (None, problem.kind)]
        problems.sort(key=lambda problem: problem.kind != "script")
        return [p for p in problems if not any(text in str(p) for text in self._allow)]

    @property
    def cause(self) -> BaseException | None:
        return next((problem.cause for problem in self.unallowed() if problem.cause), None)
