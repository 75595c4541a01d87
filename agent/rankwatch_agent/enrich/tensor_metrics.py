"""Expands tensor tables into per-tensor metrics, within a budget of series for the whole job."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankwatch.schema import tensors
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Reading, Source
from rankwatch.schema.tensors import STATISTICS, TENSOR_METRICS, Replicas, TensorInfo, TensorTable
from rankwatch_agent.detect.job import Job

# The moments just before and after an update would only double the series.
_SCOPE_LABELS = {
    **dict.fromkeys(
        (tensors.WEIGHT_BEFORE, tensors.WEIGHT_AFTER, tensors.WEIGHT_FINAL, tensors.WEIGHT_SAVED), "weight"
    ),
    **dict.fromkeys((tensors.STATE_BEFORE, tensors.STATE_AFTER), "state"),
}
# Of a job on several nodes, this many evenly spaced ranks export the tensors that have no replica.
_SAMPLED_RANKS = 8

_Key = tuple[int | None, str]


class _Row(NamedTuple):
    rank: int | None
    label: str
    tensor_id: int
    tensor: TensorInfo
    # Where its figures are: the ids of its table, and its place there.
    packed_ids: bytes
    position: int


class TensorMetrics:
    """A tensor that has been given its series keeps them, so that a backend sees no churn."""

    def __init__(self, job: Job, budget: int) -> None:
        self.has_news = False
        self.omitted_series = 0
        self._job = job
        self._room = budget // len(STATISTICS)
        # (rank, label) -> the training and step of its latest tables, and those by their ids.
        self._steps: dict[_Key, tuple[int, int]] = {}
        self._tables: dict[_Key, dict[bytes, TensorTable]] = {}
        # By the share of the budget that they draw on: rank, name and label.
        self._admitted: dict[object, set[tuple[int | None, str, str]]] = defaultdict(set)
        self._exporters: dict[Replicas, int | None] = {}
        self._suspects: set[tuple[int | None, str]] = set()
        self._chosen: list[_Row] = []
        self._chosen_for: object = None

    def observe(self, source: Source, table: TensorTable) -> None:
        key = (source.rank, _SCOPE_LABELS.get(table.scope, table.scope))
        if self._steps.get(key) != (source.training, table.step):
            self._steps[key], self._tables[key] = (source.training, table.step), {}
        self._tables[key][table.packed_ids] = table
        self.has_news = True

    def note(self, finding: Finding) -> None:
        """Its tensor is exported from now on for each suspect, whatever the budget."""
        if finding.tensor:
            self._suspects.update((rank, finding.tensor) for rank in finding.ranks or (None,))

    def readings(
        self, time_ns: int, exports_group: Callable[[Replicas], bool]
    ) -> dict[int | None, list[Reading]]:
        """By rank. `exports_group` says whether this node is the one that exports a replica group."""
        self.has_news = False
        # Choosing looks at every tensor of every rank, and its result seldom changes.
        if self._chosen_for != self._circumstances(exports_group):
            self._choose(exports_group)
        found: dict[int | None, list[Reading]] = defaultdict(list)
        for row in self._chosen:
            figures = self._tables[row.rank, row.label][row.packed_ids].stats[row.position]
            attributes = {"tensor": row.tensor.name, "scope": row.label}
            found[row.rank] += (
                Reading(
                    metric=metric.name, value=float(figures[name]), time_ns=time_ns, attributes={**attributes}
                )
                for name, metric in TENSOR_METRICS.items()
            )
        return found

    def _circumstances(self, exports_group: Callable[[Replicas], bool]) -> object:
        layouts = {key: list(tables) for key, tables in self._tables.items()}
        return layouts, len(self._suspects), len(self._job.ranks), list(map(exports_group, self._exporters))

    def _choose(self, exports_group: Callable[[Replicas], bool]) -> None:
        rows = {(row.rank, row.tensor.name, row.label): row for row in self._rows()}
        groups: dict[int | None, set[Replicas | None]] = defaultdict(set)
        for row in rows.values():
            groups[row.rank].add(row.tensor.replicas)
            if row.tensor.replicas:
                self._exporters.setdefault(row.tensor.replicas, row.rank)
        exported = {group: rank for group, rank in self._exporters.items() if exports_group(group)}
        self._chosen, self.omitted_series = [], 0
        for subject, row in sorted(rows.items(), key=lambda item: _spread_over_the_model(item[1])):
            replicas = row.tensor.replicas
            if subject[:2] not in self._suspects:
                if replicas and exported.get(replicas, -1) != row.rank:
                    continue
                pool, share = self._share(row.rank, replicas, len(groups[row.rank]))
                if len(self._admitted[pool]) + 1 <= self._room * share:
                    self._admitted[pool].add(subject)
                if subject not in self._admitted[pool]:
                    self.omitted_series += len(STATISTICS)
                    continue
            self._chosen.append(row)
        self._chosen_for = self._circumstances(exports_group)

    def _rows(self) -> Iterator[_Row]:
        for rank, label in sorted(self._tables, key=lambda key: key[0] or 0):
            for packed_ids, table in self._tables[rank, label].items():
                for position, tensor_id in enumerate(table.ids.tolist()):
                    if tensor := self._job.tensor(rank, tensor_id):
                        yield _Row(rank, label, tensor_id, tensor, packed_ids, position)

    def _share(self, rank: int | None, replicas: Replicas | None, groups: int) -> tuple[object, float]:
        """Agents keep to one budget without talking. Each rank has an equal part, divides it among its
        groups, and leaves it to the rank that exports for it."""
        world_size = self._job.world_size
        if len(self._job.ranks) >= world_size:
            return "job", 1.0
        if replicas:
            return replicas, replicas.size / world_size / groups
        stride = math.ceil(world_size / _SAMPLED_RANKS)
        speaks_for = 0 if (rank or 0) % stride else min(stride, world_size - (rank or 0))
        return rank, speaks_for / world_size / groups


def _spread_over_the_model(row: _Row) -> float:
    """Any start of this order samples all depths evenly, with every scope and rank of each tensor."""
    return row.tensor_id * 0.6180339887498949 % 1
