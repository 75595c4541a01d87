"""Parameters that get gradients and never change."""

from collections.abc import Iterator

import numpy as np

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import UNAPPLIED_GRADIENT, RestingParameters
from rankwatch.schema.records import Source
from rankwatch.schema.steps import DETAILS, GRADIENTS, StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.layouts import PerTensor, Slots
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.wording import and_more_tensors

UNCHANGED_UPDATES = 20
# An update made by hand, outside any optimizer, may come only every few steps.
UNAPPLIED_UPDATES = 12
# Updates between two readings are only inferred, so this many must have been seen.
LEAST_READINGS = 3
# Only steps with details tell which parameters rest, and which are in no optimizer.
_LEAST_DETAILS = 2
# Beside the run's largest. Below it lies what rounding leaves of a gradient that is zero in theory, such as
# that of a bias before a normalisation, and all gradients once training has converged.
_NEGLIGIBLE_GRADIENT = 1e-3
# Beside its peak. Updates vanish by design at the end of a decay.
_NEGLIGIBLE_RATE = 0.1


# Since a tensor last changed: the updates in all, those that should have changed it, how many of these were
# seen, and the steps with details that found it in an optimizer and in none.
_COUNTS = ("idle", "due", "seen", "active", "left_out")


class _Rank:
    def __init__(self, slots: Slots) -> None:
        self.tensors = PerTensor(
            slots,
            fingerprint=("<u8", 4),
            is_read=bool,
            is_idle=bool,
            is_resting=bool,
            had_gradient=bool,
            **dict.fromkeys(_COUNTS, np.int64),
        )
        # Of the step under way.
        self.tables: list[TensorTable] = []
        self.resting: list[str] = []
        # Since the last step that read weights and gradients: all, and those at a rate that is in effect.
        self.updates = self.effective_updates = 0
        self.largest_gradient = self.peak_rate = self.last_rate = 0.0


class StalledParameter(Detector):
    wants = (TensorTable, RestingParameters, StepRecord)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks: dict[int | None, _Rank] = {}
        self._reported = PerTensor(job.slots, stalled=bool)

    def observe(
        self, source: Source, record: TensorTable | RestingParameters | StepRecord
    ) -> Iterator[Finding]:
        if not is_first_replica(self.job, source.rank):
            return
        if source.rank not in self._ranks:
            self._ranks[source.rank] = _Rank(self.job.slots)
        state = self._ranks[source.rank]
        if isinstance(record, StepRecord):
            yield from self._judge(source.rank, record, state)
            state.tables, state.resting = [], []
        elif isinstance(record, RestingParameters):
            state.resting = record.names
        elif record.scope in (WEIGHT_BEFORE, GRADIENT, UNAPPLIED_GRADIENT):
            state.tables.append(record)
            if record.scope == WEIGHT_BEFORE:
                _note_weights(state.tensors, self.job.layout(source.rank, record).slots, record)

    def _judge(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        rate, last_rate, tensors = record.learning_rate, state.last_rate, state.tensors
        state.last_rate, state.peak_rate = rate or 0.0, max(state.peak_rate, rate or 0.0)
        # The first release's records have no plan, and all their checks had details.
        has_details = record.planned(DETAILS) if record.work else bool(state.tables)
        if has_details:
            resting = self.job.slots.of(state.resting)
            tensors["is_resting"][:] = False
            tensors["is_resting"][resting] = True
            tensors["due"][resting] = tensors["active"][resting] = 0
        if record.skipped:
            return
        state.updates += 1
        # A rate that still rises is warming up.
        state.effective_updates += rate is not None and _NEGLIGIBLE_RATE * state.peak_rate < rate <= last_rate
        scopes = {table.scope for table in state.tables}
        # An optimizer that has no gradients at all sends no table of them.
        if WEIGHT_BEFORE not in scopes or (len(scopes) == 1 and not record.planned(GRADIENTS)):
            return
        sizes, unapplied = self._sizes(rank, state)
        state.largest_gradient = max(state.largest_gradient, float(sizes.max()))
        has_gradient = (sizes > _NEGLIGIBLE_GRADIENT * state.largest_gradient) & ~tensors["is_resting"]
        idle = tensors["is_idle"] & ~self._reported["stalled"]
        due = idle & has_gradient & (state.effective_updates > 0)
        tensors["idle"][idle] += state.updates
        # One that had no gradient at the last reading may have had none in between.
        tensors["due"][due] += np.where(tensors["had_gradient"][due], state.effective_updates, 1)
        tensors["seen"][due] += 1
        tensors["active"][idle & ~tensors["is_resting"]] += has_details
        tensors["left_out"][idle & unapplied] += 1
        tensors["had_gradient"][:] = has_gradient
        state.updates = state.effective_updates = 0

        has_waited = (tensors["left_out"] >= _LEAST_DETAILS) & (tensors["idle"] >= UNAPPLIED_UPDATES)
        is_plain = (tensors["left_out"] >= LEAST_READINGS) & (not record.automatic)
        yield from self._finding(
            rank,
            record.step,
            idle & (has_waited | is_plain),
            "no_optimizer",
            "gradients, but no optimizer applies them. Build the optimizer after the model's last "
            "change, or set requires_grad=False on what should stay frozen.",
        )
        is_known = (tensors["seen"] >= LEAST_READINGS) & (tensors["active"] >= _LEAST_DETAILS)
        yield from self._finding(
            rank,
            record.step,
            due & is_known & (tensors["due"] >= UNCHANGED_UPDATES),
            "unchanged",
            f"gradients, but no bit has changed over {UNCHANGED_UPDATES} updates. The updates "
            "may be too small for the dtype: keep fp32 master weights, or raise the learning rate.",
        )

    def _sizes(self, rank: int | None, state: _Rank) -> tuple[np.ndarray, np.ndarray]:
        """The root mean square of each slot's gradient, and whether it has one that no optimizer applies."""
        tables = [(self.job.layout(rank, table).slots, table) for table in state.tables]
        sizes, unapplied = np.zeros(len(self.job.slots.names)), np.zeros(len(self.job.slots.names), bool)
        for slots, table in tables:
            if table.scope == GRADIENT:
                sizes[slots] = table.stats["norm"] / np.sqrt(np.maximum(table.stats["count"], 1))
            elif table.scope == UNAPPLIED_GRADIENT:
                unapplied[slots] = table.stats["norm"] > 0
        return sizes, unapplied

    def _finding(
        self, rank: int | None, step: int, stalled: np.ndarray, cause: str, what: str
    ) -> Iterator[Finding]:
        if names := [self.job.slots.names[slot] for slot in np.flatnonzero(stalled).tolist()]:
            self._reported["stalled"][stalled] = True
            what = f"{and_more_tensors(names[0], len(names))} get{'' if len(names) > 1 else 's'} {what}"
            what += f" If this is meant, set RANKWATCH_IGNORE=stalled_parameter.{cause}."
            evidence = {"rule": cause, "cause": cause, "tensors": names[:100], "count": len(names)}
            yield self.finding("stalled_parameter", "warning", [rank], step, what, evidence, names[0])


def _note_weights(tensors: PerTensor, slots: np.ndarray, table: TensorTable) -> None:
    fingerprints = table.stats["fingerprint"]
    same = (
        (tensors["fingerprint"][slots] == fingerprints).all(axis=1) & tensors["is_read"][slots] & (slots > 0)
    )
    tensors["fingerprint"][slots], tensors["is_read"][slots], tensors["is_idle"][slots] = (
        fingerprints,
        True,
        same,
    )
    changed = slots[~same]
    for count in _COUNTS:
        tensors[count][changed] = 0
