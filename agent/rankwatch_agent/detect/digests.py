"""Reduces a rank's table to the small records that detectors compare across ranks."""

from collections.abc import Iterator

import numpy as np

from rankwatch.schema.records import Record, Source
from rankwatch.schema.tensors import (
    GRADIENT,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    WEIGHT_FINAL,
    WEIGHT_SAVED,
    NonFiniteTensors,
    ReplicaReport,
    TensorTable,
)
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.layouts import replica_groups

_MAX_NAMES = 256
_FINAL = (WEIGHT_FINAL, WEIGHT_SAVED)


def digests(job: Job, source: Source, table: TensorTable) -> Iterator[Record]:
    stats = table.stats
    is_finite = not (np.count_nonzero(stats["nans"]) or np.count_nonzero(stats["infs"]))
    if not is_finite:
        yield _non_finite_tensors(job, source, table)
    # Replicas need not overflow alike, and a NaN has its own detector.
    if table.scope in (WEIGHT_BEFORE, WEIGHT_AFTER, *_FINAL) or (table.scope == GRADIENT and is_finite):
        yield from _replica_reports(job, source, table)


def _replica_reports(job: Job, source: Source, table: TensorTable) -> Iterator[ReplicaReport]:
    """One report for each replica group that has tensors in the table."""
    if source.rank is None:
        return
    stats = table.stats
    for group in job.layout(source.rank, table).derive(replica_groups):
        rows = stats if len(group.rows) == len(stats) else stats.take(group.rows)
        yield ReplicaReport(
            step=table.step + (table.scope == WEIGHT_AFTER),
            replicas=group.replicas,
            ranks=[source.rank],
            tensors=group.tensors,
            packed_fingerprints=rows["fingerprint"].tobytes(),
            final=table.scope in _FINAL,
            scope=WEIGHT_BEFORE if table.scope in _FINAL else table.scope,
            layout=group.key,
            packed_norms=rows["norm"].tobytes() if table.scope == GRADIENT else b"",
        )


def _non_finite_tensors(job: Job, source: Source, table: TensorTable) -> NonFiniteTensors:
    stats = table.stats

    def names(rows: np.ndarray) -> list[str]:
        found = (job.tensor(source.rank, tensor_id) for tensor_id in table.ids[rows][:_MAX_NAMES].tolist())
        return [tensor.name for tensor in found if tensor]

    has_nans, has_infinities = stats["nans"] > 0, stats["infs"] > 0
    return NonFiniteTensors(
        step=table.step,
        scope=table.scope,
        with_nans=names(has_nans),
        with_only_infinities=names(has_infinities & ~has_nans),
    )
