"""The running totals behind the agent's own metrics."""

import threading
import time
from collections import Counter

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Reading


class Counters:
    """Safe to share among threads. Labels are given in the order of the metric's attributes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[tuple[Metric, tuple[str, ...]]] = Counter()

    def add(self, metric: Metric, amount: int, *labels: str) -> None:
        """Add 0 at start-up: Prometheus sees no increase in a series that is born at 1."""
        with self._lock:
            self._totals[metric, labels] += amount

    def total(self, metric: Metric) -> int:
        with self._lock:
            return sum(value for (counted, _), value in self._totals.items() if counted == metric)

    def readings(self) -> list[Reading]:
        with self._lock:
            return [reading(metric, value, *labels) for (metric, labels), value in self._totals.items()]


def reading(metric: Metric, value: float, *labels: str) -> Reading:
    attributes = dict(zip(metric.attributes, labels, strict=True))
    return Reading(metric=metric.name, value=value, time_ns=time.time_ns(), attributes={**attributes})
