"""The metrics, each declared once. OpenTelemetry gets them all, and so does any other sink."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import metrics

from .logs import guard, log_own_error

Labels = dict[str, str | bool]

MOST_LABEL_VALUES = 100
"""For each label of a metric, in one process. Further values are counted as `other`."""

_meter = metrics.get_meter("livekit-agents-hardened")
sinks: tuple[Callable[[Metric, float, Labels], object], ...] = ()
series_makers: tuple[Callable[[Metric, Labels], object], ...] = ()
"""Told of a series before its first event. Sinks hear only of events."""


@dataclass(eq=False)
class Metric:
    """A counter, or with `buckets` a histogram of seconds."""

    name: str
    description: str
    fixed_labels: tuple[str, ...] = ()
    """Their values are ours, or names of classes. Prometheus gets no others."""
    buckets: tuple[float, ...] = ()
    _seen: dict[str, set[str | bool]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._export = (
            _meter.create_histogram(
                self.name, "s", self.description, explicit_bucket_boundaries_advisory=self.buckets
            ).record
            if self.buckets
            else _meter.create_counter(self.name, description=self.description).add
        )

    def record(self, value: float = 1, /, **labels: str | bool) -> None:
        """An error here costs the call nothing."""
        try:
            bounded = {name: self._bounded(name, label) for name, label in labels.items()}
            self._export(value, bounded)
            for sink in sinks:
                sink(self, value, bounded)
        except Exception:
            log_own_error(self.name)

    def start_at_zero(self, **values: Iterable[str | bool]) -> None:
        """For each combination of labels. `increase` misses the event that creates a series."""
        with guard(self.name):
            for combination in itertools.product(*values.values()):
                pairs = zip(values, combination, strict=True)
                labels = {name: self._bounded(name, label) for name, label in pairs}
                if not self.buckets:  # OpenTelemetry has no empty histogram
                    self._export(0, labels)
                for make in series_makers:
                    make(self, labels)

    def _bounded(self, label: str, value: str | bool) -> str | bool:
        seen = self._seen.setdefault(label, set())
        if len(seen) < MOST_LABEL_VALUES:
            seen.add(value)
        return value if value in seen else "other"


def naming(kind: str, provider: Any, providers: Sequence[Any]) -> Labels:
    """An adapter's provider. Two of one class differ in their position."""
    position = providers.index(provider) if provider in providers else "other"
    return {"kind": kind, "provider": provider.label, "position": str(position)}


_PROVIDER = ("kind", "provider", "position")

CALLS = Metric("lk.hardened.calls", "Sessions started, and jobs that crashed without one")
FAILED_CALLS = Metric("lk.hardened.calls.failed", "Calls that ended badly", ("cause",))
CLOSES = Metric(
    "lk.hardened.close.duration",
    "Time that a session's close or retry took",
    ("reason", "degraded", "retry"),
    buckets=(0.01, 0.1, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 130),
)
DEGRADED_STEPS = Metric(
    "lk.hardened.close.degraded_steps", "Steps of a close that did not end well", ("outcome",)
)
WORK_CANCELLED = Metric("lk.hardened.work.cancelled", "Work that ran out of time", ("kind",))
FAILOVERS = Metric("lk.hardened.failovers", "Times that a provider was marked down", _PROVIDER)
RACES = Metric("lk.hardened.races", "Providers that won or lost a race", (*_PROVIDER, "result"))
LOOP_RESTARTS = Metric("lk.hardened.loop.restarts", "Long-lived tasks restarted", ("loop",))
STALLS = Metric("lk.hardened.stalls", "Stalls, by what the caller was waiting for", ("cause",))
DEAD_AIR = Metric(
    "lk.hardened.dead_air",
    "Silence that a caller sat through while owed a reply",
    buckets=(0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 20, 30, 60),
)
EXTRA_REQUESTS = Metric(
    "lk.hardened.extra_requests", "Times that a silent provider was asked again", ("kind",)
)
UNANSWERED_TURNS = Metric("lk.hardened.unanswered_turns", "Turns of a caller that got no reply")
