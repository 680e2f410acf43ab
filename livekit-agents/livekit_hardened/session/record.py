"""What has gone wrong in one call. It holds names, times and places, and no words of the call."""

from __future__ import annotations

import dataclasses
import json
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from ..aio.report import CloseReport
from .stall import Stall

MOST_ENTRIES = 200
"""Of each list. The latest are kept."""

PlanStep = Literal["hold", "retry", "apology", "transfer", "transfer_failed", "hang_up"]


@dataclass(frozen=True)
class ErrorReport:
    """One of the session's `error` events."""

    type: str
    """Such as `llm_error`."""
    label: str
    error: str
    """The type of the exception."""
    status_code: int | None
    recoverable: bool
    created_at: float


@dataclass(frozen=True)
class CallReport:
    """Why a caller waited, or went unanswered. Each list keeps its latest 200 entries."""

    stalls: tuple[Stall, ...]
    unanswered_turns: int
    dead_air: tuple[float, ...]
    """Seconds of silence before each reply."""
    failed_tools: tuple[str, ...]
    errors: tuple[ErrorReport, ...]
    failovers: tuple[str, ...]
    """The label of each provider that a fallback adapter marked down."""
    extra_requests: tuple[str, ...]
    """The kind of each provider that was silent, and was asked again."""
    restarts: tuple[str, ...]
    plan_steps: tuple[PlanStep, ...]
    """What the outage plan did."""
    in_outage: bool
    """The caller has waited too long, not for a tool, and has had no answer since."""
    close: CloseReport | None

    def to_json(self) -> dict[str, Any]:
        """Plain data, for `json.dumps`."""
        close = json.loads(self.close.to_json()) if self.close else None
        data: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self)))
        return data | {"close": close}


class Record:
    """What `CallReport` is made from, as the call goes on."""

    def __init__(self) -> None:
        self.stalls = deque[Stall](maxlen=MOST_ENTRIES)
        self.unanswered_turns = 0
        self.dead_air = deque[float](maxlen=MOST_ENTRIES)
        self.failed_tools = deque[str](maxlen=MOST_ENTRIES)
        self.errors = deque[ErrorReport](maxlen=MOST_ENTRIES)
        self.failovers = deque[str](maxlen=MOST_ENTRIES)
        self.extra_requests = deque[str](maxlen=MOST_ENTRIES)
        self.restarts = deque[str](maxlen=MOST_ENTRIES)
        self.plan_steps = deque[PlanStep](maxlen=MOST_ENTRIES)
        self.in_outage = False

    def report(self, close: CloseReport | None) -> CallReport:
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, deque) else value
            for name, value in vars(self).items()
        }
        return CallReport(**fields, close=close)
