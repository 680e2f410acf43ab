"""Whom a race asks next. Providers are known by their *place*, since one may be listed twice."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .attempt import Attempt
from .request import Request


class Lineup:
    def __init__(self, request: Request[Any]) -> None:
        self._request, self._health = request, request.health
        self.order = request.order()
        self._all_down = not any(map(self._health.available, self.order))
        if self._all_down and request.is_all_repeatable():
            # Or one that always dies in mid-output would keep the others from ever being asked.
            self.order = sorted(self.order, key=self._health.failed_at)
        self._latest: dict[int, Attempt] = {}
        self._asked_again: set[int] = set()
        self._passed = 0

    def note_asked(self, place: int, attempt: Attempt) -> None:
        if place in self._latest:
            self._asked_again.add(place)
        self._latest[place] = attempt

    def counts(self, failure: Attempt) -> bool:
        """A request that stock would not have made must not bring an unknown model's turn."""
        return failure.has_led or not failure.is_extra or self._request.is_all_repeatable()

    def next_alone(self) -> int | None:
        """With nobody running: stock's choice, or else one that may have recovered unseen."""
        if not self._latest and self._health.available(self.order[0]):
            return 0
        places = [
            p for p, failure in self._candidates(()) if not (failure and self.counts(failure))
        ]
        as_stock = [p for p in places if self._all_down or self._health.available(self.order[p])]
        return next(iter(as_stock or [p for p in places if self._may_race(p)]), None)

    def next_beside(self, running: Collection[Attempt]) -> int | None:
        """Anyone may join, but those that are available come first."""
        if not all(self._request.may_race(attempt.provider) for attempt in running):
            return None
        places = [
            place
            for place, failure in self._candidates(running)
            if (failure is None or failure.reporter.has_recovered)
            and self._may_join(place, running)
        ]
        return max(places, key=lambda p: self._health.available(self.order[p]), default=None)

    def probe_before(self, place: int | None) -> None:
        """As stock does: those that a request passes on its way to one that works."""
        for provider in self.order[self._passed : place]:
            attempt = self._latest.get(self._passed)
            self._passed += 1
            # Its retry may be about to start, and a local model takes one request at a time.
            if not (self._health.available(provider) or (attempt and attempt.is_owed_retry)):
                self._request.probe(provider)

    def _candidates(self, running: Collection[Attempt]) -> list[tuple[int, Attempt | None]]:
        """Each place that is free and has said nothing, with its attempt if that has failed."""
        latest = ((place, self._standing(place)) for place in range(len(self.order)))
        return [
            (place, attempt if attempt and attempt.error else None)
            for place, attempt in latest
            if attempt is None or not (attempt in running or attempt.has_led)
        ]

    def _standing(self, place: int) -> Attempt | None:
        """Its latest attempt. One that is owed a retry counts as not made, once."""
        attempt = self._latest.get(place)
        is_owed = attempt and attempt.is_owed_retry and place not in self._asked_again
        return None if is_owed else attempt

    def _may_race(self, place: int) -> bool:
        return self._request.may_race(self.order[place])

    def _may_join(self, place: int, running: Collection[Attempt]) -> bool:
        request, provider = self._request, self.order[place]
        if self._health.breaks_off(provider):  # its first word would beat a slow, whole answer
            hopes = (a for a in running if self._health.available(a.provider) and not a.is_retrying)
            if any(a.silence + a.reporter.earlier_silence < request.timeout for a in hopes):
                return False
        is_busy = self._health.is_probing(provider, request.probe_field) or any(
            attempt.provider is provider for attempt in running
        )
        return self._may_race(place) and (not is_busy or request.may_ask_twice(provider))
