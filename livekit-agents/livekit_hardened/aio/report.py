"""The account of a close. It holds names, times and places: no arguments, locals or transcript."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

Outcome = Literal["ok", "running", "failed", "cancelled", "timed_out", "stuck"]


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class StepReport:
    name: str
    outcome: Outcome
    duration: float
    """Seconds that the latest attempt took, or has taken so far."""
    attempts: int
    pending: bool
    """Another `aclose()` will try this step again."""
    location: Location | None = None
    """Where the step was waiting when time ran out, or where it raised."""
    error: str | None = None
    """The type of the exception that it raised."""

    def __str__(self) -> str:
        error = f" ({self.error})" if self.error else ""
        attempts = f", {self.attempts} attempts" if self.attempts > 1 else ""
        place = f", at {self.location}" if self.location else ""
        return f"{self.name}: {self.outcome}{error} after {self.duration:.2f} s{attempts}{place}"


@dataclass(frozen=True)
class CloseReport:
    reason: str
    duration: float
    """Seconds spent closing, retries included."""
    forced: bool
    """The drain or finish budget ran out."""
    finished: bool
    """False while the close is under way, as it is inside a `close` handler."""
    steps: tuple[StepReport, ...]
    slow: bool = False
    """The application's work held the close up for longer than the drain budget."""

    @property
    def degraded(self) -> bool:
        """A budget ran out, or a step has gone wrong."""
        return self.forced or any(step.outcome not in ("ok", "running") for step in self.steps)

    @property
    def complete(self) -> bool:
        """The close has finished and left nothing for another `aclose()` to do."""
        return self.finished and not any(step.pending for step in self.steps)

    def to_json(self) -> str:
        """One line with sorted keys: equal reports give equal text."""
        derived = {"degraded": self.degraded, "complete": self.complete}
        return json.dumps(dataclasses.asdict(self) | derived, sort_keys=True)

    def __str__(self) -> str:
        found = {"forced": self.forced, "degraded": self.degraded, "slow": self.slow, "clean": True}
        health = next(word for word, is_so in found.items() if is_so)
        state = "complete" if self.complete else "work left" if self.finished else "under way"
        head = f"{health} close ({self.reason}), {self.duration:.2f} s, {state}"
        return "\n  ".join([head, *map(str, self.steps)])
