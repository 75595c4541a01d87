"""Reduces a rank's table to the small records that detectors compare across ranks."""

from collections.abc import Iterator

import numpy as np

from rankwatch.schema.loop import LoneTensors
from rankwatch.schema.records import Record, Source
from rankwatch.schema.tensors import (
    GRADIENT,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    WEIGHT_FINAL,
    WEIGHT_SAVED,
    NonFiniteTensors,
    ReplicaReport,
    TensorInfo,
    TensorTable,
)
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.layouts import replica_groups

_MAX_NAMES = 256
_LONE_FIRST_STEPS = _LONE_INTERVAL = 16
# Odd, so that a change in one word of a fingerprint changes their sum.
_MIXERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x27D4EB2F165667C5], np.uint64
)
_FINAL = (WEIGHT_FINAL, WEIGHT_SAVED)


def digests(job: Job, source: Source, table: TensorTable) -> Iterator[Record]:
    stats = table.stats
    is_finite = not (np.count_nonzero(stats["nans"]) or np.count_nonzero(stats["infs"]))
    if not is_finite:
        yield _non_finite_tensors(job, source, table)
    # Replicas need not overflow alike, and a NaN has its own detector.
    if table.scope in (WEIGHT_BEFORE, WEIGHT_AFTER, *_FINAL) or (table.scope == GRADIENT and is_finite):
        yield from _replica_reports(job, source, table)
    if table.scope in (WEIGHT_BEFORE, GRADIENT) and is_finite and job.world_size > 1:
        yield from _lone_tensors(job, source, table)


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


def _lone_tensors(job: Job, source: Source, table: TensorTable) -> Iterator[LoneTensors]:
    """Of a model with no known replicas or shards. Each has names in it, so few steps get one."""
    age = table.step - job.first_step.get(source.rank, table.step)
    if age >= _LONE_FIRST_STEPS and table.step % _LONE_INTERVAL:
        return
    if names := job.layout(source.rank, table).derive(_names_if_lone):
        stats = table.stats
        sums = np.where(stats["norm"] > 0, (stats["fingerprint"] * _MIXERS).sum(axis=1), np.uint64(0))
        yield LoneTensors(
            step=table.step, scope=table.scope, digests=dict(zip(names, sums.tolist(), strict=True))
        )


def _names_if_lone(tensors: list[TensorInfo]) -> list[str]:
    is_lone = all(tensor.name and not (tensor.replicas or tensor.shard) for tensor in tensors)
    return [tensor.name for tensor in tensors] if is_lone else []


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
