"""Optimizer state that no sequence of gradients could have produced."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import MOMENT_BOUND, SECOND_MOMENT, STEP_COUNTER
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import STATE_BEFORE, TensorInfo, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.layouts import PerTensor

_AVERAGES_OF_SQUARES = (SECOND_MOMENT, "max_exp_avg_sq", "square_avg")
# Quantised state holds codes, which may be negative.
_UNQUANTISED = ("float64", "float32", "bfloat16", "float16")
# Room for rounding, and for betas that changed between checks.
_BOUND_MARGIN = 2.0
_RESUME = "Resume from a checkpoint saved before it."


class OptimizerState(Detector):
    wants = (TensorTable,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._history: dict[int | None, PerTensor] = {}
        # What is wrong with one rank's state stays wrong, and soon is with its replicas' too.
        self._reported: set[tuple[str, str]] = set()

    def observe(self, source: Source, table: TensorTable) -> Iterator[Finding]:
        if source.rank not in self._history:
            self._history[source.rank] = PerTensor(
                self.job.slots, is_counted=bool, count=float, counted_at=np.int64, was_within_bound=bool
            )
        if table.scope == STATE_BEFORE:
            yield from self._negative_squares(source.rank, table)
            yield from self._counters_gone_back(source.rank, table)
        elif table.scope == MOMENT_BOUND:
            yield from self._beyond_bound(source.rank, table)

    def _negative_squares(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        layout, lowest = self.job.layout(rank, table), table.stats["min"]
        rows = np.flatnonzero((lowest < 0) & layout.derive(_are_squares))
        negative = {layout.tensors[row].name: float(lowest[row]) for row in rows}
        what = f"is an average of squares, yet holds {{:.3g}}. {_RESUME}"
        yield from self._report(rank, table.step, "negative_second_moment", "critical", negative, what)

    def _counters_gone_back(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        layout, history = self.job.layout(rank, table), self._history[rank]
        rows = layout.derive(_counter_rows)
        slots, counts = layout.slots[rows], table.stats["max"][rows]
        is_lower = ~(counts >= np.where(history["is_counted"][slots], history["count"][slots], counts))
        went_back, went_on = {}, not is_lower.all()
        for slot, count in zip(slots[is_lower].tolist(), counts[is_lower].tolist(), strict=True):
            was_reset = count.is_integer() and 0 <= count < table.step - history["counted_at"][slot]
            if not was_reset:
                went_back[self.job.slots.names[slot]] = count
        history["is_counted"][slots], history["count"][slots] = True, counts
        history["counted_at"][slots] = table.step
        # Loading an earlier state takes all of an optimizer's counters back to one value.
        is_rollback = len(set(went_back.values())) == 1 and (len(went_back) > 1 or not went_on)
        if not is_rollback:
            what = "has gone back to {:.6g}, while the other counters went on. Look for a write to it."
            yield from self._report(rank, table.step, "step_counter", "warning", went_back, what)

    def _beyond_bound(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        largest = np.fmax(table.stats["max"], -table.stats["min"])
        # State that was loaded from a run with other betas starts beyond the bound.
        layout = self.job.layout(rank, table)
        was_within = self._history[rank]["was_within_bound"]
        rows = np.flatnonzero((largest > _BOUND_MARGIN) & was_within[layout.slots] & (layout.slots > 0))
        beyond = {layout.tensors[row].name: float(largest[row]) for row in rows}
        was_within[layout.slots[largest <= 1]] = True
        what = (
            "has a first moment {:.3g} times what Adam allows for its second. "
            "Look for code that resets or loads only one of them."
        )
        yield from self._report(rank, table.step, "adam_bound", "warning", beyond, what)

    def _report(
        self, rank: int | None, step: int, rule: str, severity: Severity, values: dict[str, float], what: str
    ) -> Iterator[Finding]:
        names = [name for name in values if (rule, name) not in self._reported]
        if not names:
            return
        self._reported.update((rule, name) for name in names)
        evidence: dict[str, Any] = {"rule": rule, "value": values[names[0]], "tensors": names[:20]}
        what = f"{names[0]} {what.format(values[names[0]])}"
        yield self.finding("optimizer_state", severity, [rank], step, what, evidence, names[0])


def _are_squares(tensors: list[TensorInfo]) -> np.ndarray:
    return np.array(
        [
            one.name.rpartition(":")[2] in _AVERAGES_OF_SQUARES and one.dtype in _UNQUANTISED
            for one in tensors
        ],
        bool,
    )


def _counter_rows(tensors: list[TensorInfo]) -> np.ndarray:
    return np.flatnonzero(
        [one.name.endswith(f":{STEP_COUNTER}") and math.prod(one.shape) == 1 for one in tensors]
    )
