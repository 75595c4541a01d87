"""A weight or an optimizer state that changed between two updates, when nothing should write to it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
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
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.layouts import PerTensor
from rankwatch_agent.detect.wording import and_more_tensors
from rankwatch_agent.detect.writes import Flip, Writes

_EARLIER_SCOPE = {WEIGHT_BEFORE: WEIGHT_AFTER, WEIGHT_SAVED: WEIGHT_AFTER, STATE_BEFORE: STATE_AFTER}
# How long a flip waits for its replicas, if its step does not end.
_PATIENCE_S = 5.0


class _Suspect(NamedTuple):
    rank: int | None
    step: int
    flip: Flip
    seen_s: float


class WeightCorruption(Detector):
    wants = (TensorTable,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # By rank, and by the scope that is read after an update.
        self._after_update: dict[tuple[int | None, str], list[TensorTable]] = defaultdict(list)
        self._writes: dict[tuple[int | None, str], Writes] = {}
        self._reported = PerTensor(job.slots, written=bool)
        self._suspects: list[_Suspect] = []
        self._now_s = math.inf

    def observe(self, source: Source, table: TensorTable) -> Iterator[Finding]:
        rank = source.rank
        if table.scope in _EARLIER_SCOPE.values():
            kept = self._after_update[rank, table.scope]
            kept[:] = [*(each for each in kept if each.step == table.step), table]
        elif table.scope in _EARLIER_SCOPE:
            key = rank, _EARLIER_SCOPE[table.scope]
            earlier = [each for each in self._after_update[key] if each.step == table.step - 1]
            alike = [each for each in earlier if each.packed_ids == table.packed_ids]
            if key not in self._writes:
                self._writes[key] = Writes(self.job.slots)
            for each in alike[-1:] or earlier:
                self._writes[key].note_check(table.step)
                if each.packed_stats != table.packed_stats or not alike:
                    written, flips = self._writes[key].compare(each, table, self.job.layout(rank, table))
                    yield from self._outside_write(rank, table.step, written)
                    self._suspects += [_Suspect(rank, table.step, flip, self._now_s) for flip in flips]

    def settle(self, step: int) -> Iterator[Finding]:
        return self._judge([one for one in self._suspects if one.step <= step])

    def tick(self, now_s: float) -> Iterator[Finding]:
        self._now_s = now_s
        return self._judge([one for one in self._suspects if now_s - one.seen_s > _PATIENCE_S])

    def finish(self) -> Iterator[Finding]:
        return self._judge(self._suspects)

    def _judge(self, due: list[_Suspect]) -> Iterator[Finding]:
        if not due:
            return
        # No fault strikes the same bit of two replicas at once: the job wrote it.
        ranks = Counter((one.step, one.flip) for one in self._suspects)
        judged = {(one.step, one.flip) for one in due}
        due = [one for one in self._suspects if (one.step, one.flip) in judged]
        self._suspects = [one for one in self._suspects if (one.step, one.flip) not in judged]
        for rank, step, flip, _ in due:
            if flip.tensor.replicas and ranks[step, flip] > 1:
                yield from self._outside_write(rank, step, self.job.slots.of([flip.tensor.name]))
            else:
                yield self._corruption(rank, step, flip.tensor, flip.element, flip.bit)

    def _corruption(self, rank: int | None, step: int, tensor: TensorInfo, element: int, bit: int) -> Finding:
        element += tensor.offset or 0
        evidence = {"element": element, "bit": bit, "dtype": tensor.dtype}
        within_shard = tensor.shard and tensor.offset is None
        if within_shard:
            evidence["element_of"] = "shard"
        what = (
            f"{tensor.name}[{element}]{' of its shard' if within_shard else ''}, bit {bit} changed between "
            f"steps. Test that device's memory, and resume from a checkpoint saved before step {step}."
        )
        return self.finding("weight_corruption", "critical", [rank], step, what, evidence, tensor.name)

    def _outside_write(self, rank: int | None, step: int, slots: np.ndarray) -> Iterator[Finding]:
        reported = self._reported["written"]
        names = [self.job.slots.names[slot] for slot in slots[~reported[slots]].tolist()]
        reported[slots] = True
        if names:
            what = (
                f"{and_more_tensors(names[0], len(names))} changed outside the optimizer, in the way that a "
                "clamp, an average or a load does. Nothing to do if your code writes there."
            )
            evidence = {"tensors": names[:20], "count": len(names)}
            yield self.finding("outside_write", "info", [rank], step, what, evidence, names[0])
