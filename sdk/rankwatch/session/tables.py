"""Measures named tensors and queues the result as tables."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rankwatch.export.queue import Deferred, RecordQueue
from rankwatch.schema.records import Record
from rankwatch.schema.tensors import STATS, TensorInfo, TensorTable
from rankwatch.session.coverage import CoverageLog
from rankwatch.session.schedule import Schedule
from rankwatch.tensors import Later, Measurement, measure
from rankwatch.tensors.watched import MAX_TENSOR_IDS, TensorIds, Watched

# Keeps each record under 1 MB, well inside every receiver's limit on a request.
_MAX_ROWS = 8192
# Spent on the export thread to pack and send one table, whatever its size.
_EXPORT_COST_S = 100e-6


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
        versions: Sequence[int] = (),
        scale: Later | None = None,
        micro_batch: int | None = None,
    ) -> Measurement | None:
        """Measure the tensors now. The statistics are divided by `scale`."""
        if not watched:
            return None
        readings = Readings.of(watched)
        self.put(scope, step, [readings], versions, unscaling(scale), micro_batch)
        return readings.measurement

    def put(
        self,
        scope: str,
        step: int,
        readings: Sequence[Readings],
        versions: Sequence[int] = (),
        divisor: Divisor | None = None,
        micro_batch: int | None = None,
    ) -> None:
        """Queue earlier readings as one table. What could not be measured goes into the coverage."""
        if not readings:
            return
        ids = self._name(readings)
        self._schedule.charge(_EXPORT_COST_S)
        time_ns = time.time_ns()

        def build() -> list[Record]:
            stats = np.concatenate([each.measurement.stats() for each in readings])
            self._schedule.charge(sum(each.measurement.device_seconds for each in readings))
            kept = ids >= 0
            if divisor is not None:
                divisors = np.broadcast_to(divisor.value(), len(stats))
                kept &= divisors != 0
                with np.errstate(all="ignore"):
                    for statistic in ("min", "max", "mean", "norm"):
                        stats[statistic] /= divisors
            stats, kept_ids = stats[kept], ids[kept].astype("<u4")
            kept_versions = np.array(versions, "<i8")[kept] if versions else np.empty(0)
            return [
                TensorTable(
                    step=step,
                    scope=scope,
                    time_ns=time_ns,
                    packed_ids=kept_ids[at : at + _MAX_ROWS].tobytes(),
                    packed_stats=stats[at : at + _MAX_ROWS].tobytes(),
                    packed_versions=kept_versions[at : at + _MAX_ROWS].tobytes(),
                    micro_batch=micro_batch,
                )
                for at in range(0, len(stats), _MAX_ROWS)
            ]

        def ready() -> bool:
            return all(each.measurement.ready() for each in readings) and (divisor is None or divisor.ready())

        self._queue.put(Deferred(ready, build, size_bytes=len(ids) * STATS.itemsize))

    def _name(self, readings: Sequence[Readings]) -> np.ndarray:
        """The id of each row; -1 for one that is left out."""
        ids, names = self._ids.assign([info for each in readings for info in each.infos])
        for part in names:
            self._queue.put(part, sticky_key=("names", part.first))
        if None in ids:
            self._coverage.skip("some tensors", f"past the limit of {MAX_TENSOR_IDS:,} names and shapes")
        first_row = 0
        for infos, measurement in readings:
            for row, reason in measurement.skipped.items():
                self._coverage.skip(infos[row].name, reason)
                ids[first_row + row] = None
            first_row += len(infos)
        return np.array([-1 if tensor_id is None else tensor_id for tensor_id in ids], np.int64)


def unscaling(scale: Later | None) -> Divisor | None:
    """A scale that has collapsed to zero leaves the figures as they are."""
    return None if scale is None else Divisor(scale.ready, lambda: scale.value() or 1.0)
