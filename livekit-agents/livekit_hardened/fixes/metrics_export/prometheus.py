"""Our metrics in upstream's Prometheus client: in its multiprocess directory, or its registry."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from typing import Any

from prometheus_client import REGISTRY, Counter, Histogram, values

from ...patching import Patch
from ...runtime import metrics
from ...runtime.logs import logger

DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

_creating = threading.Lock()
_series: dict[tuple[object, ...], Counter | Histogram] = {}
_unusable: set[str | None] = set()


def _record(metric: metrics.Metric, value: float, labels: metrics.Labels) -> None:
    series = _series_of(metric, labels)
    if isinstance(series, Histogram):
        series.observe(value)
    elif series is not None:
        series.inc(value)


def _series_of(metric: metrics.Metric, labels: metrics.Labels) -> Counter | Histogram | None:
    # The worker sets the variable as it starts, long after the client has made up its mind.
    directory = os.environ.get(DIRECTORY)
    key = (metric, directory, *map(labels.__getitem__, metric.fixed_labels))
    if key not in _series and directory not in _unusable:
        try:
            with _creating:
                _series[key] = _create(metric, directory, key[2:])
        except OSError as error:  # only a worker creates it, and a script or a test has none
            _unusable.add(directory)
            logger.warning("cannot write the lk_hardened_* metrics to %s: %s", DIRECTORY, error)
    return _series.get(key)


def _create(metric: metrics.Metric, directory: str | None, labels: tuple[object, ...]) -> Any:
    words = [str(label).lower() if isinstance(label, bool) else label for label in labels]
    usual, thread = values.ValueClass, threading.get_ident()
    ours = _values_in(directory) if directory else values.MutexValue

    def value(*args: Any, **kwargs: Any) -> Any:
        # Another job's thread may be creating a series of the application's at this moment.
        kind = ours if threading.get_ident() == thread else usual
        return kind(*args, **kwargs)

    values.ValueClass = value  # the client has no other way to choose where a series is kept
    try:
        family = _family(metric, directory)
        return family.labels(*words) if words else family
    finally:
        values.ValueClass = usual


@functools.cache
def _family(metric: metrics.Metric, directory: str | None) -> Counter | Histogram:
    name, labels = metric.name.replace(".", "_"), metric.fixed_labels
    registry = None if directory else REGISTRY
    if not metric.buckets:
        return Counter(name, metric.description, labels, registry=registry)
    return Histogram(
        name, metric.description, labels, unit="seconds", registry=registry, buckets=metric.buckets
    )


@functools.cache
def _values_in(directory: str) -> Any:
    def owner() -> str:
        return _claim_files(directory, os.getpid())

    return values.MultiProcessValue(owner)  # type: ignore[no-untyped-call]


@functools.cache
def _claim_files(directory: str, pid: int) -> str:
    """The name of the first set of files that no living process has. It counts on from there.

    The client would name them by process, and each call would leave more for every scrape to read.
    """
    if sys.platform == "win32":  # jobs are threads there by default
        return f"hardened{pid}"
    import fcntl

    for number in itertools.count():
        lock = os.open(os.path.join(directory, f"hardened{number}.lock"), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until the process ends
            break
        except (BlockingIOError, PermissionError):
            os.close(lock)
    return f"hardened{number}"


def plan(patch: Patch) -> None:
    patch.assign(metrics, "sinks", (*metrics.sinks, _record))
    patch.assign(metrics, "series_makers", (_series_of,))
