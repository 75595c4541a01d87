"""A weight or an optimizer state that changed between two updates, when nothing should write to it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import (
    STATE_AFTER,
    STATE_BEFORE,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    WEIGHT_SAVED,
    TensorInfo,
    TensorTable,
)
from rankwatch.tensors.fingerprint import Change, locate
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.wording import and_more_tensors

_EARLIER_SCOPE = {WEIGHT_BEFORE: WEIGHT_AFTER, WEIGHT_SAVED: WEIGHT_AFTER, STATE_BEFORE: STATE_AFTER}
# A tensor that the user's code has written this often is theirs, even when one write looks like a flip.
_HABITUAL_WRITES = 2
# Faults strike one tensor. When this many change at once and most of them widely, it is one sweep of
# the user's (a clamp, a mask), which can leave a single changed bit in some tensor.
_SWEEP_TENSORS = 3


class _Changed(NamedTuple):
    tensor_id: int
    tensor: TensorInfo
    # Set when exactly one bit changed, with no sign of a deliberate write.
    flip: Change | None


@dataclass
class _RankHistory:
    # Scope -> the tables of the latest update.
    after_update: dict[str, list[TensorTable]] = field(default_factory=dict)
    outside_writes: Counter[int] = field(default_factory=Counter)
    # Tensor id -> the step of its latest check, if it had changed then.
    changed_at: dict[int, int] = field(default_factory=dict)


class WeightCorruption(Detector):
    wants = (TensorTable,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._history: dict[int | None, _RankHistory] = defaultdict(_RankHistory)
        self._reported_writes: set[str] = set()

    def observe(self, source: Source, table: TensorTable) -> Iterator[Finding]:
        history = self._history[source.rank]
        if table.scope in _EARLIER_SCOPE.values():
            same_step = [
                kept for kept in history.after_update.get(table.scope, []) if kept.step == table.step
            ]
            history.after_update[table.scope] = [*same_step, table]
        elif table.scope in _EARLIER_SCOPE:
            # The check before a save reads a step's tensors ahead of that step's own check.
            changes = [
                change
                for earlier in history.after_update.get(_EARLIER_SCOPE[table.scope], [])
                if earlier.step == table.step - 1
                for change in self._changes(source.rank, earlier, table)
                if history.changed_at.get(change.tensor_id) != table.step
            ]
            yield from self._judge(source.rank, table.step, changes, history)
            for tensor_id in history.changed_at.keys() & table.ids.tolist():
                if history.changed_at[tensor_id] != table.step:
                    del history.changed_at[tensor_id]
            history.changed_at.update((change.tensor_id, table.step) for change in changes)

    def _changes(self, rank: int | None, earlier: TensorTable, later: TensorTable) -> Iterator[_Changed]:
        ids, earlier_rows, later_rows = np.intersect1d(earlier.ids, later.ids, return_indices=True)
        was, now = earlier.stats["fingerprint"][earlier_rows], later.stats["fingerprint"][later_rows]
        for at in np.flatnonzero((was != now).any(axis=1)):
            tensor = self.job.tensor(rank, int(ids[at]))
            if tensor is None:
                continue
            count = int(later.stats["count"][later_rows[at]])
            counted = earlier.packed_versions and later.packed_versions
            written = counted and earlier.versions[earlier_rows[at]] != later.versions[later_rows[at]]
            # Clamping a bf16 scalar, such as a temperature, often changes exactly one bit.
            scalar = count == 1 and not tensor.shard and later.scope != STATE_BEFORE
            change = None if written or scalar else locate(was[at], now[at], tensor.dtype, count)
            yield _Changed(int(ids[at]), tensor, change if change and len(change.bits) == 1 else None)

    def _judge(
        self, rank: int | None, step: int, changes: list[_Changed], history: _RankHistory
    ) -> Iterator[Finding]:
        def is_familiar(change: _Changed) -> bool:
            return (
                change.tensor_id in history.changed_at
                or history.outside_writes[change.tensor_id] >= _HABITUAL_WRITES
            )

        fresh = [change for change in changes if not is_familiar(change)]
        sweep = len(fresh) >= _SWEEP_TENSORS and 2 * sum(change.flip is None for change in fresh) > len(fresh)
        written = []
        for change in changes:
            if change.flip and not sweep and not is_familiar(change):
                yield self._corruption(rank, step, change.tensor, change.flip)
            else:
                history.outside_writes[change.tensor_id] += 1
                written.append(change.tensor.name)
        if unreported := [name for name in written if name not in self._reported_writes]:
            self._reported_writes.update(unreported)
            yield self._outside_write(rank, step, unreported)

    def _corruption(self, rank: int | None, step: int, tensor: TensorInfo, flip: Change) -> Finding:
        element, bit = flip.element + (tensor.offset or 0), flip.bits[0]
        evidence = {"element": element, "bit": bit, "dtype": tensor.dtype}
        within_shard = tensor.shard and tensor.offset is None
        if within_shard:
            evidence["element_of"] = "shard"
        what = (
            f"{tensor.name}[{element}]{' of its shard' if within_shard else ''}, bit {bit} changed between "
            f"steps. Test that device's memory, and resume from a checkpoint saved before step {step}."
        )
        return self.finding("weight_corruption", "critical", [rank], step, what, evidence, tensor.name)

    def _outside_write(self, rank: int | None, step: int, names: list[str]) -> Finding:
        what = (
            f"{and_more_tensors(names[0], len(names))} changed outside the optimizer, in the way that a "
            "clamp, an average or a load does. Nothing to do if your code writes there."
        )
        evidence = {"tensors": names[:20], "count": len(names)}
        return self.finding("outside_write", "info", [rank], step, what, evidence, names[0])
