"""Per-tensor statistics as grids of tensors by steps. A cell that stands for several keeps the extreme."""

import base64
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from rankwatch.schema.findings import Finding
from rankwatch.schema.tensors import (
    GRADIENT,
    STATE_AFTER,
    WEIGHT_AFTER,
    WEIGHT_FINAL,
    WEIGHT_SAVED,
    TensorInfo,
    TensorNames,
    TensorTable,
)
from rankwatch_agent.analysis.report.parts import Part, key_of
from rankwatch_agent.store.run_folder import Run

MAX_VIEWS = 8
# At four bytes each and in base64, this many are 2.9 MB of the page.
_MAX_CELLS = 550_000
_MAX_ROWS, _MAX_COLUMNS, _FEWEST_COLUMNS = 160, 400, 32
# Bounds the memory while tables are read: past this many names, neighbours share a row from the start.
_MAX_ROWS_READ = 640
# The gravest findings' tensors get rows of their own, and the steps this near them columns of their own.
_FINDINGS_PINNED, _NEAR_STEPS = 5, 2
# These repeat what a `before` scope shows.
_LEFT_OUT = (WEIGHT_AFTER, WEIGHT_FINAL, WEIGHT_SAVED, STATE_AFTER)
# A minimum is kept as the maximum of the negated values, so that one operation folds them all.
_PLANES = ("norm", "max", "-min", "mean", "-mean", "nans", "infs", "zeros")

_Process = tuple[int, int | None]


class View:
    """One rank in one training of one attempt."""

    def __init__(self, part: Part, rank: int | None, findings: list[Finding]) -> None:
        self.part, self.rank = part, rank
        own = [finding for finding in findings if key_of(finding) == part.key][:_FINDINGS_PINNED]
        near = range(-_NEAR_STEPS, _NEAR_STEPS + 1)
        self._pinned_steps = {one.step + offset for one in own if one.step is not None for offset in near}
        self._pinned_names = {one.tensor for one in own}
        pinned = (step - part.first_step for step in self._pinned_steps)
        self._edges = part.first_step + _starts(part.last_step - part.first_step + 1, _MAX_COLUMNS, pinned)
        self._names: list[str] = []
        # Scope -> column -> rows by planes.
        self._columns: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._steps: dict[str, set[int]] = defaultdict(set)
        self._seen: dict[str, set[int]] = defaultdict(set)
        self._has_shards = False
        self._squares: dict[int, float] = defaultdict(float)

    def name(self, tensors: dict[int, TensorInfo]) -> None:
        """`tensors`: by id, all of the process up to this training."""
        positions: dict[str, int] = {}
        self._positions = np.full(max(tensors, default=0) + 2, -1)
        for tensor_id, tensor in tensors.items():
            self._positions[tensor_id] = positions.setdefault(tensor.name, len(positions))
        self._names = list(positions)
        self._pinned_positions = {at for name, at in positions.items() if name in self._pinned_names}
        self._row_starts = _starts(len(positions), _MAX_ROWS_READ, self._pinned_positions)
        self._has_shards = any(tensor.shard for tensor in tensors.values())

    def add(self, table: TensorTable) -> None:
        if not self._names:
            return
        positions = self._positions[np.minimum(table.ids, len(self._positions) - 1)]
        stats, positions = table.stats[positions >= 0], positions[positions >= 0]
        if not len(positions):
            return
        not_finite = stats["nans"] + stats["infs"]
        with np.errstate(over="ignore"):
            planes = [-stats[name[1:]] if name[0] == "-" else stats[name] for name in _PLANES]
            values = np.stack(planes, axis=1).astype(np.float32)
            if table.scope == GRADIENT:
                self._squares[table.step] += math.nan if not_finite.any() else np.square(stats["norm"]).sum()
        # The norm of no finite value is stored as 0.
        values[(not_finite == stats["count"]) & (not_finite > 0), 0] = np.nan
        columns, column = self._columns[table.scope], self._column_of(table.step)
        if column not in columns:
            columns[column] = np.full((len(self._row_starts), len(_PLANES)), np.nan, np.float32)
        np.fmax.at(columns[column], self._row_starts.searchsorted(positions, "right") - 1, values)
        self._steps[table.scope].add(table.step)
        self._seen[table.scope].update(positions.tolist())

    def applied_gradient_norms(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and norms, after any clipping. A shard's norm is not the model's."""
        steps = [] if self._has_shards else sorted(self._squares)
        return np.array(steps, int), np.sqrt([self._squares[step] for step in steps])

    def cells(self, most_columns: int) -> int:
        total = 0
        for scope, columns in self._columns.items():
            planes = 5 + sum(any(np.any(each[:, at] > 0) for each in columns.values()) for at in (5, 6))
            total += min(len(self._seen[scope]), _MAX_ROWS) * planes * min(len(columns), most_columns)
        return total

    def packed(self, most_columns: int) -> dict[str, Any]:
        return {scope: self._packed(scope, most_columns) for scope in self._columns}

    def _column_of(self, steps: Any) -> Any:
        return np.maximum(self._edges.searchsorted(steps, "right") - 1, 0)

    def _packed(self, scope: str, most_columns: int) -> dict[str, Any]:
        steps, seen = np.array(sorted(self._steps[scope])), np.array(sorted(self._seen[scope]))
        rows_of = self._row_starts.searchsorted(seen, "right") - 1
        rows, row_starts, names = _grouped(seen, rows_of, _MAX_ROWS, self._pinned_positions)
        columns, column_starts, spans = _grouped(
            steps, self._column_of(steps), most_columns, self._pinned_steps
        )
        planes = np.stack([self._columns[scope][column][rows] for column in columns.tolist()], axis=1)
        planes = np.fmax.reduceat(np.fmax.reduceat(planes, row_starts, axis=0), column_starts, axis=1)
        norm, high, low, high_mean, low_mean, nans, infs, zeros = planes.transpose(2, 0, 1)
        mean = np.where(high_mean >= low_mean, high_mean, -low_mean)
        values = {"norm": norm, "max": high, "min": -low, "mean": mean, "zeros": zeros}
        values |= {name: plane for name, plane in (("nans", nans), ("infs", infs)) if np.any(plane > 0)}
        return {
            "rows": [
                self._names[group[0]][:200] + (f" and {len(group) - 1} more" if len(group) > 1 else "")
                for group in names
            ],
            "firstSteps": [int(span[0]) for span in spans],
            "lastSteps": [int(span[-1]) for span in spans],
            "storedSteps": len(steps),
            "values": {
                name: base64.b64encode(plane.astype("<f4").tobytes()).decode()
                for name, plane in values.items()
            },
        }


def fill(run: Run, views: Sequence[View]) -> None:
    by_source = {(*view.part.key, view.rank): view for view in views}
    # An id keeps its meaning through all the trainings of a process.
    tensors: dict[_Process, dict[int, TensorInfo]] = {
        (view.part.key.attempt, view.rank): {} for view in views
    }
    for source, record in run.records(TensorNames):
        if (source.attempt, source.rank) in tensors and isinstance(record, TensorNames):
            tensors[source.attempt, source.rank].update(enumerate(record.tensors, record.first))
    for view in views:
        view.name(tensors[view.part.key.attempt, view.rank])
    for source, table in run.records(TensorTable):
        found = by_source.get((source.attempt, source.training, source.rank))
        if found and isinstance(table, TensorTable) and table.scope not in _LEFT_OUT:
            found.add(table)


def heat_maps(views: Sequence[View]) -> list[tuple[View, dict[str, Any]]]:
    """Of as many views as have tables and fit the page. The first get the most columns."""
    shown = [(view, cells) for view in views if (cells := view.cells(_FEWEST_COLUMNS))]
    while len(shown) > 1 and sum(cells for _, cells in shown) > _MAX_CELLS:
        shown.pop()
    spare, maps = _MAX_CELLS - sum(cells for _, cells in shown), []
    for view, fewest in shown:
        choices = (2 * _MAX_COLUMNS, 200, 128, 64)
        columns = next((each for each in choices if view.cells(each) - fewest <= spare), _FEWEST_COLUMNS)
        spare -= view.cells(columns) - fewest
        maps.append((view, view.packed(columns)))
    return maps


def _grouped(
    items: np.ndarray, slots: np.ndarray, most: int, pinned: Collection[int]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Joins neighbouring slots: the slots in use, where each group of them starts, and each group's items."""
    used, firsts = np.unique(slots, return_index=True)
    starts = _starts(len(used), most, np.flatnonzero(np.isin(items[firsts], list(pinned))).tolist())
    return used, starts, np.split(items, firsts[starts[1:]])


def _starts(count: int, most: int, pinned: Iterable[int]) -> np.ndarray:
    """Where each of about `most` groups of neighbours starts. Those that are pinned stay alone."""
    alone = [start for at in pinned for start in (at, at + 1) if 0 <= start < count]
    return np.union1d(np.arange(0, count, math.ceil(count / most) or 1), np.array(alone, int))
