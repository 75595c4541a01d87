"""Optimizer state that no sequence of gradients could have produced."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import MOMENT_BOUND, SECOND_MOMENT, STEP_COUNTER
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import STATE_BEFORE, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job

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
        # By rank and tensor id.
        self._counters: dict[int | None, dict[int, tuple[int, float]]] = defaultdict(dict)
        self._was_within_bound: dict[int | None, set[int]] = defaultdict(set)
        # What is wrong with one rank's state stays wrong, and soon is with its replicas' too.
        self._reported: set[tuple[str, str]] = set()

    def observe(self, source: Source, table: TensorTable) -> Iterator[Finding]:
        if table.scope == STATE_BEFORE:
            yield from self._negative_squares(source.rank, table)
            yield from self._counters_gone_back(source.rank, table)
        elif table.scope == MOMENT_BOUND:
            yield from self._beyond_bound(source.rank, table)

    def _negative_squares(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        lowest = table.stats["min"]
        negative = {
            tensor.name: float(lowest[row])
            for row in np.flatnonzero(lowest < 0)
            if (tensor := self.job.tensor(rank, int(table.ids[row])))
            and tensor.name.rpartition(":")[2] in _AVERAGES_OF_SQUARES
            and tensor.dtype in _UNQUANTISED
        }
        what = f"is an average of squares, yet holds {{:.3g}}. {_RESUME}"
        yield from self._report(rank, table.step, "negative_second_moment", "critical", negative, what)

    def _counters_gone_back(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        counters, scalars = self._counters[rank], table.stats["count"] == 1
        went_back, went_on = {}, 0
        for tensor_id, count in zip(
            table.ids[scalars].tolist(), table.stats["max"][scalars].tolist(), strict=True
        ):
            tensor = self.job.tensor(rank, tensor_id)
            if not (tensor and tensor.name.endswith(f":{STEP_COUNTER}")):
                continue
            last_step, last_count = counters.get(tensor_id, (table.step, count))
            counters[tensor_id] = table.step, count
            was_reset = count.is_integer() and 0 <= count < table.step - last_step
            if count >= last_count:
                went_on += 1
            elif not was_reset:
                went_back[tensor.name] = count
        # Loading an earlier state takes all of an optimizer's counters back to one value.
        is_rollback = len(set(went_back.values())) == 1 and (len(went_back) > 1 or not went_on)
        if not is_rollback:
            what = "has gone back to {:.6g}, while the other counters went on. Look for a write to it."
            yield from self._report(rank, table.step, "step_counter", "warning", went_back, what)

    def _beyond_bound(self, rank: int | None, table: TensorTable) -> Iterator[Finding]:
        largest = np.fmax(table.stats["max"], -table.stats["min"])
        # State that was loaded from a run with other betas starts beyond the bound.
        was_within = self._was_within_bound[rank]
        beyond = {
            tensor.name: float(largest[row])
            for row in np.flatnonzero(largest > _BOUND_MARGIN)
            if int(table.ids[row]) in was_within and (tensor := self.job.tensor(rank, int(table.ids[row])))
        }
        was_within.update(table.ids[largest <= 1].tolist())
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
