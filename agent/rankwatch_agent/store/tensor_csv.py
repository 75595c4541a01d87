"""Writes tensor tables as CSV: a file for each rank, or for each rank and range of steps."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rankwatch.schema.monitors import MonitorPlan
from rankwatch.schema.records import Record, Source
from rankwatch.schema.tensors import STATISTICS, TensorNames, TensorTable
from rankwatch_agent.store.spreadsheet import keep_as_text

RECORD_TYPES = (MonitorPlan, TensorNames, TensorTable)
HEADER = ("step", "tensor", "scope", *STATISTICS, "count", "micro_batch", "attempt")

# A spreadsheet would turn the name "1.10" into 1.1.
_LOOKS_NUMERIC = re.compile(r"[\d.:]+")


class TensorCsv:
    """Without `steps_per_file`, files are split as the job's settings asked."""

    def __init__(
        self,
        folder: Path,
        scopes: Collection[str] = (),
        steps_per_file: int | None = None,
        append: bool = False,
    ) -> None:
        # File -> the rows written to it.
        self.rows: dict[Path, int] = {}
        self._folder = folder
        self._scopes = scopes
        self._steps_per_file = steps_per_file
        self._append = append
        self._names: dict[tuple[int, int | None], dict[int, str]] = defaultdict(dict)
        self._plans: dict[tuple[int, int | None], MonitorPlan] = defaultdict(MonitorPlan)

    def add(self, source: Source, record: Record) -> None:
        process = source.attempt, source.rank
        if isinstance(record, MonitorPlan):
            self._plans[process] = record
        elif isinstance(record, TensorNames):
            self._names[process].update(
                enumerate((_as_text(each.name) for each in record.tensors), record.first)
            )
        elif isinstance(record, TensorTable) and (not self._scopes or record.scope in self._scopes):
            path = self._path(source.rank, record.step, self._plans[process])
            self._write(path, list(self._rows(source, record)))

    def _path(self, rank: int | None, step: int, plan: MonitorPlan) -> Path:
        name = "rank_unknown" if rank is None else f"rank{rank}"
        if span := self._steps_per_file or plan.steps_per_file:
            first = step - (step - (0 if self._steps_per_file else plan.start_step)) % span
            name += f"_steps{max(first, 0)}-{first + span - 1}"
        return self._folder / f"{name}.csv"

    def _rows(self, source: Source, table: TensorTable) -> Iterator[list[Any]]:
        process = source.attempt, source.rank
        wanted = self._plans[process].statistics.get(table.scope, STATISTICS)
        columns = [
            [None if math.isnan(value) else value for value in table.stats[statistic].tolist()]
            if statistic in (*wanted, "count")
            else [None] * len(table.ids)
            for statistic in (*STATISTICS, "count")
        ]
        scope = keep_as_text(table.scope)
        for tensor_id, *figures in zip(table.ids.tolist(), *columns, strict=True):
            name = self._names[process].get(tensor_id, f"unnamed tensor {tensor_id}")
            yield [table.step, name, scope, *figures, table.micro_batch, source.attempt]

    def _write(self, path: Path, rows: list[list[Any]]) -> None:
        """Opened for each table: a run can have more files than a process may hold open."""
        if not self.rows:
            self._folder.mkdir(parents=True, exist_ok=True)
        with path.open(
            "a" if self._append or path in self.rows else "w", encoding="utf-8", newline=""
        ) as file:
            csv.writer(file).writerows([*([] if file.tell() else [HEADER]), *rows])
        self.rows[path] = self.rows.get(path, 0) + len(rows)


def _as_text(name: str) -> str:
    return f"'{name}" if _LOOKS_NUMERIC.fullmatch(name) else keep_as_text(name)
