"""What a realtime session has learnt of its models, and so which one a swap may try next.

An opened session proves nothing: a plugin may return it at once, and then dial for a minute.
Models are known by their index in the adapter.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from ...aio.waiting import now
from ...providers import limits

# A model that reports an error this soon, having shown no sign of life, never came up.
_FIRST_DIAL = 1.5 * limits.REALTIME_START
# Models that fail at once are retried, as the cooldown allows, until the outage is this old.
_BRIEF_OUTAGE = 2 * limits.REALTIME_START
# With no other model to turn to, one gets this long to start.
_LONG_START = 12 * limits.REALTIME_START


class Record:
    def __init__(self) -> None:
        self.reply_is_owed = False
        """A swap has cut a reply short, and no model has answered since."""
        self._failed: set[int] = set()  # since a model last answered
        self._never_came_up: set[int] = set()
        self._outage_began = self._opened_at = self._first_error_at = math.inf
        self._showed_life = self._was_slow = False
        self._failed_in_swap: set[int] = set()
        self._slow_in_swap: set[int] = set()

    @property
    def is_outage(self) -> bool:
        """If not, a swap is the application's own, and has as long as on stock, within reason."""
        return bool(self._failed)

    def note_opened(self) -> None:
        self._opened_at, self._first_error_at = now(), math.inf
        self._showed_life = False

    def note_life(self) -> None:
        self._showed_life = True

    def note_answer(self) -> None:
        self._showed_life, self.reply_is_owed = True, False
        self._failed.clear()
        self._end_outage()

    def note_error(self) -> None:
        self._first_error_at = min(self._first_error_at, now())

    def note_slow_start(self, index: int) -> None:
        """The failure that follows is only our impatience, the first time."""
        self._was_slow = index not in self._slow_in_swap
        self._slow_in_swap.add(index)

    def note_failure(self, index: int) -> None:
        self._failed.add(index)
        was_slow, self._was_slow = self._was_slow, False
        if was_slow:
            return
        self._failed_in_swap.add(index)
        age = min(self._first_error_at, now()) - self._opened_at
        if self._showed_life or age > _FIRST_DIAL:
            self._end_outage()
        else:
            self._never_came_up.add(index)
            self._outage_began = min(self._outage_began, self._opened_at)

    def end_swap(self) -> None:
        self._failed_in_swap.clear()
        self._slow_in_swap.clear()

    def _end_outage(self) -> None:
        self._never_came_up.clear()
        self._outage_began = math.inf

    def worth_trying(self, rested: Collection[int], *, is_swapping: bool) -> set[int]:
        """Of the models whose cooldown is over. Those that were only slow come last."""
        models = set(rested) - self._slow_in_swap
        if is_swapping:  # a slow swap outlasts the cooldown
            models -= self._failed_in_swap
        if now() - self._outage_began >= _BRIEF_OUTAGE:
            models -= self._never_came_up
        return models - self._failed or models or self._slow_in_swap - self._failed_in_swap

    def start_limit(self, index: int, rested: Collection[int]) -> float:
        """Short in an outage, while another model has yet to be tried."""
        others = self.worth_trying(rested, is_swapping=True) - self._slow_in_swap - {index}
        if self.is_outage and others and index not in self._slow_in_swap:
            return limits.REALTIME_START
        self._slow_in_swap.add(index)  # so that this is its last chance
        return _LONG_START
