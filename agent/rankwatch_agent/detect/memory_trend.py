"""Whether a rank's memory has been growing steadily, and how fast."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.schema.steps import StepRecord

HOST, DEVICE = "host", "device"
LEAST_BYTES = 64 << 20

_WARM_UP_STEPS = 4
_POINTS, _PARTS = 128, 6


class _Point(NamedTuple):
    # Counts the rank's steps across its trainings.
    done: int
    step: int
    time_s: float
    used: int


class Growth(NamedTuple):
    bytes_per_step: float
    steps: int
    seconds: float
    # The latest reading.
    step: int
    used: int

    def __str__(self) -> str:
        return f"{amount(self.bytes_per_step)} a step for {self.steps:,} steps"


class Series:
    """The latest readings in full, and the older ones ever more thinly."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: deque[_Point] = deque(maxlen=_POINTS)
        self._thinned: list[_Point] = []
        self._stride = 1

    def add(self, point: _Point) -> None:
        if not self.count % self._stride:
            self._thinned.append(point)
            if len(self._thinned) == _POINTS:
                self._thinned, self._stride = self._thinned[::2], 2 * self._stride
        self.count += 1
        self.latest.append(point)

    def growth(self) -> Growth | None:
        """Over the longest stretch up to now in which it has been steady."""
        points = [each for each in self._thinned if each.done < self.latest[0].done] + list(self.latest)
        if points[-1].used - min(each.used for each in points) < LEAST_BYTES:
            return None
        everything = points
        while len(points) >= _PARTS:
            if found := _steady(points):
                return None if _is_tailing_off(everything, found) else found
            since = points[0].done + (points[-1].done - points[0].done) / 8
            points = [each for each in points if each.done > since]
        return None


def _steady(points: Sequence[_Point]) -> Growth | None:
    """The floor rises in every part. Peaks come and go, and a cache that fills rises less and less."""
    first, last = points[0], points[-1]
    parts: dict[int, list[_Point]] = defaultdict(list)
    for each in points:
        parts[(each.done - first.done) * _PARTS // (last.done - first.done + 1)].append(each)
    floors = [min(part, key=lambda each: each.used) for part in parts.values()]
    grown = floors[-1].used - floors[0].used
    if len(floors) < _PARTS or grown < LEAST_BYTES * (_PARTS - 1) / _PARTS:
        return None
    rate = grown / (floors[-1].done - floors[0].done)
    rates = [
        (later.used - each.used) / (later.done - each.done) for each, later in itertools.pairwise(floors)
    ]
    has_levelled = last.used - floors[-1].used < 0.5 * rate * (last.done - floors[-1].done)
    is_slowing = rates[-1] < 0.7 * rate or sum(rates[-2:]) < 0.85 * sum(rates[:2])
    if has_levelled or is_slowing or min(rates) < 0.5 * rate:
        return None
    return Growth(rate, last.done - first.done, last.time_s - first.time_s, last.step, last.used)


def _is_tailing_off(points: Sequence[_Point], latest: Growth) -> bool:
    """It grew faster before, and for too long to have been warming up."""
    began = points[-1].done - latest.steps
    before = [each for each in points if began - latest.steps <= each.done <= began]
    steps = before[-1].done - before[0].done
    return 2 * steps > latest.steps and before[-1].used - before[0].used > 1.3 * latest.bytes_per_step * steps


class MemoryTrends:
    def __init__(self) -> None:
        self.series: dict[tuple[int | None, str], Series] = defaultdict(Series)
        self._done: dict[int | None, int] = defaultdict(int)

    def add(self, rank: int | None, record: StepRecord) -> list[str]:
        """Returns the places that it has a reading of."""
        done = self._done[rank] = self._done[rank] + 1
        if done <= _WARM_UP_STEPS or not (record.host_bytes or record.device_bytes):
            return []
        read = {
            place: used for place, used in ((HOST, record.host_bytes), (DEVICE, record.device_bytes)) if used
        }
        for place, used in read.items():
            self.series[rank, place].add(_Point(done, record.step, record.end_ns / 1e9, used))
        return list(read)

    def verdict(self, rank: int | None) -> tuple[bool, str] | None:
        """For a rank that ran out of memory: whether it had been growing. None with too few readings."""
        read = {place: self.series[rank, place] for place in (DEVICE, HOST) if (rank, place) in self.series}
        for place, series in read.items():
            if growth := series.growth():
                return True, f"Its {place} memory had grown by {growth}."
        if any(series.count >= _PARTS for series in read.values()):
            return False, "Its memory had not been growing from step to step."
        return None


def amount(size: float) -> str:
    unit, scale = next((each for each in (("GB", 1e9), ("MB", 1e6)) if size >= each[1]), ("kB", 1e3))
    return f"{size / scale:.{0 if size >= 10 * scale else 1}f} {unit}"
