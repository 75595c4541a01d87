"""Parameters that get gradients and never change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import UNAPPLIED_GRADIENT, RestingParameters
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.wording import and_more_tensors

T = TypeVar("T")

UNCHANGED_UPDATES = 20
# An update made by hand, outside any optimizer, shows within a few checks.
UNAPPLIED_CHECKS = 3
# Beside the run's largest. Below it lies what rounding leaves of a gradient that is zero in theory, such as
# that of a bias before a normalisation, and all gradients once training has converged.
_NEGLIGIBLE_GRADIENT = 1e-3
# Beside its peak. Updates vanish by design at the end of a decay.
_NEGLIGIBLE_RATE = 0.1


@dataclass
class _Rank:
    fingerprints: dict[str, bytes] = field(default_factory=dict)
    # The tensors that have not changed since an earlier check -> how often they should have.
    idle_checks: dict[str, int] = field(default_factory=dict)
    # Of the step under way.
    gradient_sizes: dict[str, float] = field(default_factory=dict)
    unapplied: set[str] = field(default_factory=set)
    resting: set[str] = field(default_factory=set)
    largest_gradient: float = 0.0
    peak_rate: float = 0.0
    last_rate: float = 0.0


class StalledParameter(Detector):
    wants = (TensorTable, RestingParameters, StepRecord)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks: dict[int | None, _Rank] = defaultdict(_Rank)
        self._reported: set[str] = set()

    def observe(
        self, source: Source, record: TensorTable | RestingParameters | StepRecord
    ) -> Iterator[Finding]:
        if not is_first_replica(self.job, source.rank):
            return
        state = self._ranks[source.rank]
        if isinstance(record, StepRecord):
            yield from self._judge(source.rank, record, state)
        elif isinstance(record, RestingParameters):
            state.resting = set(record.names)
        elif record.scope == WEIGHT_BEFORE:
            for name, fingerprint in self._named(source.rank, record, record.stats["fingerprint"]):
                if state.fingerprints.get(name) == (packed := fingerprint.tobytes()):
                    state.idle_checks.setdefault(name, 0)
                else:
                    state.fingerprints[name] = packed
                    state.idle_checks.pop(name, None)
        elif record.scope == GRADIENT:
            sizes = record.stats["norm"] / np.sqrt(np.maximum(record.stats["count"], 1))
            state.gradient_sizes.update(self._named(source.rank, record, sizes.tolist()))
        elif record.scope == UNAPPLIED_GRADIENT:
            state.unapplied.update(
                name for name, norm in self._named(source.rank, record, record.stats["norm"]) if norm
            )

    def _named(self, rank: int | None, table: TensorTable, values: Iterable[T]) -> Iterator[tuple[str, T]]:
        for tensor_id, value in zip(table.ids.tolist(), values, strict=True):
            if tensor := self.job.tensor(rank, tensor_id):
                yield tensor.name, value

    def _judge(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        sizes, unapplied, resting = state.gradient_sizes, state.unapplied, state.resting
        state.gradient_sizes, state.unapplied, state.resting = {}, set(), set()
        rate, last_rate = record.learning_rate, state.last_rate
        state.last_rate, state.peak_rate = rate or 0.0, max(state.peak_rate, rate or 0.0)
        if record.skipped or not (sizes or unapplied):
            return
        state.largest_gradient = max(state.largest_gradient, *sizes.values(), 0.0)
        # A rate that still rises is warming up.
        is_rate_in_effect = rate is not None and _NEGLIGIBLE_RATE * state.peak_rate < rate <= last_rate
        left_out, unchanged = set(), set()
        for name in state.idle_checks.keys() - self._reported:
            if name in unapplied:
                state.idle_checks[name] += 1
                if state.idle_checks[name] >= UNAPPLIED_CHECKS:
                    left_out.add(name)
            elif is_rate_in_effect and name not in resting:
                state.idle_checks[name] += sizes.get(name, 0) > _NEGLIGIBLE_GRADIENT * state.largest_gradient
                if state.idle_checks[name] >= UNCHANGED_UPDATES:
                    unchanged.add(name)
        if left_out:
            yield self._finding(
                rank,
                record.step,
                [name for name in state.fingerprints if name in left_out],
                "no_optimizer",
                "gradients, but no optimizer applies them. Build the optimizer after the model's last "
                "change, or set requires_grad=False on what should stay frozen.",
            )
        if unchanged:
            yield self._finding(
                rank,
                record.step,
                [name for name in state.fingerprints if name in unchanged],
                "unchanged",
                f"gradients, but no bit has changed over {UNCHANGED_UPDATES} checked updates. The updates "
                "may be too small for the dtype: keep fp32 master weights, or raise the learning rate.",
            )

    def _finding(self, rank: int | None, step: int, names: list[str], cause: str, what: str) -> Finding:
        self._reported.update(names)
        what = f"{and_more_tensors(names[0], len(names))} get{'' if len(names) > 1 else 's'} {what}"
        evidence = {"cause": cause, "tensors": names[:100], "count": len(names)}
        return self.finding("stalled_parameter", "warning", [rank], step, what, evidence, names[0])
