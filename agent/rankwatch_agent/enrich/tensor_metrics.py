"""Expands tensor tables into per-tensor metrics, within a budget of series."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankwatch.schema import tensors
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Reading
from rankwatch.schema.tensors import STATISTICS, TENSOR_METRICS, Replicas, TensorInfo, TensorTable
from rankwatch_agent.detect.job import Job

# The moments just before and after an update would only double the series.
_SCOPE_LABELS = {
    **dict.fromkeys(
        (tensors.WEIGHT_BEFORE, tensors.WEIGHT_AFTER, tensors.WEIGHT_FINAL, tensors.WEIGHT_SAVED), "weight"
    ),
    **dict.fromkeys((tensors.STATE_BEFORE, tensors.STATE_AFTER), "state"),
}


class _Subject(NamedTuple):
    rank: int | None
    tensor_id: int
    label: str


class TensorMetrics:
    """A tensor that has been given its series keeps them, so that a backend sees no churn."""

    def __init__(self, job: Job, budget: int) -> None:
        self.has_news = False
        self.omitted_series = 0
        self._job = job
        self._room = budget // len(STATISTICS)
        # (rank, label) -> the tables of the latest step.
        self._tables: dict[tuple[int | None, str], list[TensorTable]] = {}
        self._admitted: set[_Subject] = set()
        self._exporters: dict[Replicas, int | None] = {}
        self._suspects: set[tuple[int | None, str]] = set()

    def observe(self, rank: int | None, table: TensorTable) -> None:
        key = (rank, _SCOPE_LABELS.get(table.scope, table.scope))
        self._tables[key] = [*(kept for kept in self._tables.get(key, ()) if kept.step == table.step), table]
        self.has_news = True

    def note(self, finding: Finding) -> None:
        """Its tensor is exported from now on for each suspect, whatever the budget."""
        if finding.tensor:
            self._suspects.update((rank, finding.tensor) for rank in finding.ranks or (None,))

    def readings(
        self, time_ns: int, exports_group: Callable[[Replicas], bool]
    ) -> dict[int | None, list[Reading]]:
        """By rank. `exports_group` says whether this node is the one that exports a replica group."""
        found: dict[int | None, list[Reading]] = defaultdict(list)
        self.has_news, self.omitted_series = False, 0
        rows = dict(self._rows(exports_group))
        for subject in sorted(rows, key=_spread_over_the_model):
            tensor, table, row = rows[subject]
            if (subject.rank, tensor.name) not in self._suspects and not self._admit(subject):
                self.omitted_series += len(STATISTICS)
                continue
            figures = table.stats[row]
            found[subject.rank] += (
                Reading(
                    metric=metric.name,
                    value=float(figures[statistic]),
                    time_ns=time_ns,
                    attributes={"tensor": tensor.name, "scope": subject.label},
                )
                for statistic, metric in TENSOR_METRICS.items()
            )
        return found

    def _rows(
        self, exports_group: Callable[[Replicas], bool]
    ) -> Iterator[tuple[_Subject, tuple[TensorInfo, TensorTable, int]]]:
        for rank, label in sorted(self._tables, key=lambda key: key[0] or 0):
            for table in self._tables[rank, label]:
                for row, tensor_id in enumerate(table.ids.tolist()):
                    tensor = self._job.tensor(rank, tensor_id)
                    if tensor and (
                        not tensor.replicas
                        or (
                            exports_group(tensor.replicas)
                            and self._exporters.setdefault(tensor.replicas, rank) == rank
                        )
                        or (rank, tensor.name) in self._suspects
                    ):
                        yield _Subject(rank, tensor_id, label), (tensor, table, row)

    def _admit(self, subject: _Subject) -> bool:
        if len(self._admitted) < self._room:
            self._admitted.add(subject)
        return subject in self._admitted


def _spread_over_the_model(subject: _Subject) -> float:
    """Any start of this order samples all depths evenly, with every scope and rank of each tensor."""
    return subject.tensor_id * 0.6180339887498949 % 1
