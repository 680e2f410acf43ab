"""How long a provider usually needs to answer, and the budget for asking it a second time."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from typing import Any

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS

from ..runtime import metrics

LEAST_DELAY = 2.0
"""In seconds. It is also the delay for a provider that has not answered yet."""
BACKUP_DELAY = 2.0
"""How much later an adapter's backup is asked."""

_REMEMBERED_ANSWERS = 50
_USUAL_SHARE, _MARGIN = 0.9, 1.25
_MOST_CREDIT, _CREDIT_PER_ANSWER = 3.0, 0.025
_SLOW_ANSWERS_AFTER_EXTRA = 20
_MOST_MODELS = 100

# For each event loop, so that jobs in threads need no lock.
_paces: weakref.WeakKeyDictionary[object, dict[tuple[type, str, str], Pace]]
_paces = weakref.WeakKeyDictionary()


class Pace:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._waits: deque[float] = deque(maxlen=_REMEMBERED_ANSWERS)
        self._delay = LEAST_DELAY
        self._credit = _MOST_CREDIT
        self._answers_owed = 0

    def delay(self, timeout: float, default: float = DEFAULT_API_CONNECT_OPTIONS.timeout) -> float:
        """The silence that is unusual. Whoever raises a timeout expects longer ones."""
        return max(self._delay, LEAST_DELAY + timeout - default)

    def note_answer(self, wait: float) -> None:
        """A request's output began this long after it was due."""
        self._waits.append(wait)
        self._credit = min(self._credit + _CREDIT_PER_ANSWER, _MOST_CREDIT)
        self._answers_owed = 0 if wait < LEAST_DELAY else self._answers_owed - 1
        if wait * _MARGIN > LEAST_DELAY or self._delay > LEAST_DELAY:
            usual = sorted(self._waits)[int(len(self._waits) * _USUAL_SHARE)]
            self._delay = max(LEAST_DELAY, usual * _MARGIN)

    def take_extra(self, *, may_overdraw: bool = False) -> bool:
        """Whether the budget allows a second request now. If so, it is counted as sent.

        The next has to wait for a prompt answer, or many slow ones: the model may always be slow.
        """
        if self._credit < 1 - may_overdraw or self._answers_owed > 0:
            return False
        self._credit -= 1
        self._answers_owed = _SLOW_ANSWERS_AFTER_EXTRA
        metrics.EXTRA_REQUESTS.record(kind=self._kind)
        return True


def pace_of(kind: str, provider: Any) -> Pace:
    """Shared by the providers of one class and model, since each call may make its own."""
    paces = _paces.setdefault(asyncio.get_running_loop(), {})
    key = type(provider), provider.label, provider.model
    if (pace := paces.get(key)) is None:
        if len(paces) >= _MOST_MODELS:
            del paces[next(iter(paces))]
        pace = paces[key] = Pace(kind)
    return pace
