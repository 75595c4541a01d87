"""Measures named tensors and queues the result as tables."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwatch.export.queue import Deferred, RecordQueue
from rankwatch.schema.integrity import LOCAL_GRADIENT, MOMENT_BOUND, UNAPPLIED_GRADIENT
from rankwatch.schema.records import Record
from rankwatch.schema.steps import DETAILS, GRADIENTS, STATE, WEIGHTS
from rankwatch.schema.tensors import (
    GRADIENT,
    STATE_AFTER,
    STATE_BEFORE,
    STATS,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    TensorInfo,
    TensorTable,
)
from rankwatch.session.coverage import CoverageLog
from rankwatch.session.schedule import Schedule
from rankwatch.tensors import Later, Measurement, measure
from rankwatch.tensors.catalogue import Listing
from rankwatch.tensors.watched import MAX_TENSOR_IDS, TensorIds, Watched

# Keeps each record under 1 MB, well inside every receiver's limit on a request.
_MAX_ROWS = 8192
_ROW_BYTES = STATS.itemsize
# Spent on the export thread to pack and send a table.
_EXPORT_S, _EXPORT_S_PER_ROW = 10e-6, 0.15e-6
# Scope -> the work that it is billed to, and how many steps later that work ends. Monitors are not billed.
_BILLED = {
    WEIGHT_AFTER: (WEIGHTS, 1),
    WEIGHT_BEFORE: (WEIGHTS, 0),
    STATE_AFTER: (STATE, 1),
    STATE_BEFORE: (STATE, 0),
    GRADIENT: (GRADIENTS, 0),
    **dict.fromkeys((LOCAL_GRADIENT, MOMENT_BOUND, UNAPPLIED_GRADIENT), (DETAILS, 0)),
}


class Readings(NamedTuple):
    """Tensors as they were at one moment. It holds none of them."""

    infos: list[TensorInfo]
    measurement: Measurement

    @classmethod
    def of(cls, watched: Sequence[Watched]) -> "Readings":
        return cls([each.info for each in watched], measure([each.tensor for each in watched]))


class Divisor(NamedTuple):
    """What a table's statistics are divided by: one number, or one for each row. Rows with 0 are left out."""

    ready: Callable[[], bool]
    value: Callable[[], float | np.ndarray]


class TableRecorder:
    def __init__(self, queue: RecordQueue, coverage: CoverageLog, schedule: Schedule) -> None:
        self._queue = queue
        self._coverage = coverage
        self._schedule = schedule
        self._ids = TensorIds()

    def record(
        self,
        scope: str,
        step: int,
        watched: Sequence[Watched],
        scale: Later | None = None,
        micro_batch: int | None = None,
    ) -> None:
        """Measure the tensors now. The statistics are divided by `scale`."""
        if watched:
            self.put(scope, step, [Readings.of(watched)], unscaling(scale), micro_batch)

    def put(
        self,
        scope: str,
        step: int,
        readings: Sequence[Readings],
        divisor: Divisor | None = None,
        micro_batch: int | None = None,
    ) -> None:
        """Queue earlier readings as one table. What could not be measured goes into the coverage."""
        if readings:
            ids = self._name([info for each in readings for info in each.infos])
            self._defer(scope, step, ids, readings, b"", divisor, micro_batch)

    def put_listed(
        self,
        scope: str,
        step: int,
        listing: Listing,
        measurement: Measurement,
        with_versions: bool = False,
        scale: Later | None = None,
    ) -> None:
        """The way of what is read on every step: its ids are known, and its rows mostly need no more work."""
        if not listing.infos:
            return
        if listing.ids is None:
            listing.ids = self._name(listing.infos)
            listing.packed_ids = listing.ids.astype("<u4").tobytes() if listing.ids.min() >= 0 else b""
        versions = measurement.versions if with_versions else b""
        if scale is None and listing.packed_ids and measurement.is_whole:
            self._bill(scope, len(listing.infos))
            stats = memoryview(measurement.packed)
            for table in _tables(scope, step, time.time_ns(), listing.packed_ids, stats, versions):
                self._queue.put(table)
        else:
            readings = [Readings(listing.infos, measurement)]
            self._defer(scope, step, listing.ids.copy(), readings, versions, unscaling(scale), None)

    def _bill(self, scope: str, rows: int) -> None:
        if billed := _BILLED.get(scope):
            self._schedule.spent_s[billed[0]] += _EXPORT_S + _EXPORT_S_PER_ROW * rows

    def _defer(
        self,
        scope: str,
        step: int,
        ids: np.ndarray,
        readings: Sequence[Readings],
        versions: bytes,
        divisor: Divisor | None,
        micro_batch: int | None,
    ) -> None:
        first_row = 0
        for infos, measurement in readings:
            for row, reason in measurement.skipped.items():
                self._coverage.skip(infos[row].name, reason)
                ids[first_row + row] = -1
            first_row += len(infos)
        self._bill(scope, len(ids))
        time_ns = time.time_ns()

        def build() -> list[Record]:
            stats = np.concatenate([each.measurement.stats() for each in readings])
            if scope in _BILLED and (device_s := sum(each.measurement.device_seconds for each in readings)):
                work, later = _BILLED[scope]
                self._schedule.charge(work, step + later, device_s)
            kept = ids >= 0
            if divisor is not None:
                divisors = np.broadcast_to(divisor.value(), len(stats))
                kept &= divisors != 0
                with np.errstate(all="ignore"):
                    for statistic in ("min", "max", "mean", "norm"):
                        stats[statistic] /= divisors
            kept_ids = ids[kept].astype("<u4").tobytes()
            kept_versions = versions and np.frombuffer(versions, "<i8")[kept].tobytes()
            return [
                *_tables(scope, step, time_ns, kept_ids, stats[kept].tobytes(), kept_versions, micro_batch)
            ]

        def ready() -> bool:
            return all(each.measurement.ready() for each in readings) and (divisor is None or divisor.ready())

        self._queue.put(Deferred(ready, build, size_bytes=len(ids) * STATS.itemsize))

    def _name(self, infos: Sequence[TensorInfo]) -> np.ndarray:
        """The id of each; -1 for one that is left out."""
        ids, names = self._ids.assign(infos)
        for part in names:
            self._queue.put(part, sticky_key=("names", part.first))
        if (ids < 0).any():
            self._coverage.skip("some tensors", f"past the limit of {MAX_TENSOR_IDS:,} names and shapes")
        return ids


def _tables(
    scope: str,
    step: int,
    time_ns: int,
    ids: bytes,
    stats: Any,
    versions: bytes,
    micro_batch: int | None = None,
) -> list[TensorTable]:
    return [
        TensorTable(
            step=step,
            scope=scope,
            time_ns=time_ns,
            packed_ids=ids[at * 4 : (at + _MAX_ROWS) * 4],
            packed_stats=stats[at * _ROW_BYTES : (at + _MAX_ROWS) * _ROW_BYTES],
            packed_versions=versions[at * 8 : (at + _MAX_ROWS) * 8],
            micro_batch=micro_batch,
        )
        for at in range(0, len(ids) // 4, _MAX_ROWS)
    ]


def unscaling(scale: Later | None) -> Divisor | None:
    """A scale that has collapsed to zero leaves the figures as they are."""
    return None if scale is None else Divisor(scale.ready, lambda: scale.value() or 1.0)
