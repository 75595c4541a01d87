"""Chooses what of the ranks' records is written. All of them are judged."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

import msgspec
import xxhash

from rankwatch.schema.checkpoints import SaveBegan
from rankwatch.schema.findings import Finding
from rankwatch.schema.monitors import MonitorPlan
from rankwatch.schema.records import Batch, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import WEIGHT_FINAL, TensorNames, TensorTable
from rankwatch_agent.store.replay import OUT_OF_ORDER
from rankwatch_agent.store.worth import BULK
from rankwatch_agent.store.writer import Write

# Sixteen steps of eight ranks with 4,500 rows each: as long as a verdict waits for a late rank.
_HELD_BYTES = 64 << 20
_TABLE_OVERHEAD_BYTES = 300
# Each time that tables kept for one reason have taken this share of the size cap, half as many are kept.
_SHARE = 1 / 100
_REMEMBERED_STEPS = 10_000

# Training and step.
_Step = tuple[int, int]


class _Ration:
    """What it admits grows with the logarithm of what it is offered, so no run is too long."""

    def __init__(self, allowance_bytes: float, spent_bytes: int = 0) -> None:
        self.spent_bytes = spent_bytes
        self._allowance_bytes = max(int(allowance_bytes), 1)
        self._offers = 0
        self._last: dict[int, int] = {}

    def admits(self, number: int, series: int = 0) -> bool:
        """The first in each stride. Strides are powers of two, so that nodes and runs choose alike."""
        halvings, last = self.spent_bytes // self._allowance_bytes, self._last.get(series)
        if number and last is not None and halvings and number >> halvings <= last >> halvings:
            return False
        self._last[series] = number
        return True

    def admits_next(self) -> bool:
        self._offers += 1
        return self.admits(self._offers)


class Keeping:
    """At `auto`, tables wait in memory, and are written only if their step turns out to matter."""

    def __init__(self, cap_bytes: int, stored_table_bytes: int, write: Callable[[], Write]) -> None:
        self._write = write
        self._regular = _Ration(cap_bytes * _SHARE, stored_table_bytes // 2)
        self._for_saves = _Ration(cap_bytes * _SHARE, stored_table_bytes // 4)
        self._for_findings = _Ration(cap_bytes * _SHARE * 3, stored_table_bytes // 4)
        # Who pays for a step's tables; None if they are not kept.
        self._payers: OrderedDict[_Step, _Ration | None] = OrderedDict()
        self._held: deque[tuple[Source, TensorTable]] = deque()
        self._held_bytes = 0
        self._last_save: _Step | None = None
        self._automatic: dict[int | None, bool] = {}
        self._monitored: dict[int | None, bool] = {}
        self._digests: dict[int | None, dict[Hashable, int]] = {}

    def take(self, batch: Batch, packed: bytes | None) -> None:
        source = batch.source
        kept = [record for record in batch.records if self._keeps(source, record, bool(batch.sender))]
        if len(kept) == len(batch.records):
            self._write().batches.append((batch, packed))
        else:
            self._write().batches.append((Batch(source, kept, batch.sequence, batch.sender), None))
        for record in kept:
            if isinstance(record, SaveBegan) and self._last_save != (source.training, record.step):
                self._last_save = source.training, record.step
                if self._for_saves.admits_next():
                    self._release(source.training, range(record.step - 1, record.step + 1), self._for_saves)

    def note_stored(self, source: Source, record: Record) -> None:
        """By an earlier agent."""
        if not isinstance(record, TensorTable):
            self._keeps(source, record, is_numbered=True)

    def note_finding(self, finding: Finding) -> None:
        if finding.step is not None and (finding.severity == "critical" or self._for_findings.admits_next()):
            self._release(finding.training, range(finding.step - 2, finding.step + 2), self._for_findings)

    def finish(self) -> None:
        """Writes each rank's last two steps that have tables."""
        last = {source.rank: (source.training, table.step) for source, table in self._held}
        for training, step in set(last.values()):
            self._release(training, range(step - 1, step + 1), self._regular)
        self._held.clear()
        self._held_bytes = 0

    def _keeps(self, source: Source, record: Record, is_numbered: bool) -> bool:
        if isinstance(record, TensorTable):
            return self._keeps_table(source, record)
        if isinstance(record, StepRecord):
            self._automatic[source.rank] = record.automatic
        elif isinstance(record, MonitorPlan):
            self._monitored[source.rank] = bool(record.statistics)
        if isinstance(record, BULK):
            return True
        # An introduction may overtake the numbered batch that first held its records.
        return self._is_new(source, record) or (
            is_numbered and not isinstance(record, RankInfo | TensorNames)
        )

    def _is_new(self, source: Source, record: Record) -> bool:
        digest = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(record))
        digests = self._digests.setdefault(source.rank, {})
        key = (
            type(record),
            record.first if isinstance(record, TensorNames) else getattr(record, "name", None),
        )
        if digests.get(key) == digest:
            return False
        digests[key] = digest
        return True

    def _keeps_table(self, source: Source, table: TensorTable) -> bool:
        if self._monitored.get(source.rank) or table.scope == WEIGHT_FINAL:
            return True
        step = (source.training, table.step)
        if step not in self._payers:
            self._assign(step, self._regular if self._regular.admits(table.step, source.training) else None)
        if payer := self._payers[step]:
            payer.spent_bytes += _size(table)
        # A rank says whether it is at `auto` when its first step ends.
        if payer or not self._automatic.get(source.rank):
            return True
        self._held.append((source, table))
        self._held_bytes += _size(table)
        while self._held_bytes > _HELD_BYTES:
            self._held_bytes -= _size(self._held.popleft()[1])
        return False

    def _assign(self, step: _Step, payer: _Ration | None) -> None:
        self._payers[step] = payer
        if len(self._payers) > _REMEMBERED_STEPS:
            self._payers.popitem(last=False)

    def _release(self, training: int, steps: range, payer: _Ration) -> None:
        """Also those of these steps that are still to come."""
        for step in steps:
            self._assign((training, step), payer)
        held, self._held = self._held, deque()
        for source, table in held:
            if source.training == training and table.step in steps:
                self._write().batches.append((Batch(source, [table], OUT_OF_ORDER), None))
                payer.spent_bytes += _size(table)
                self._held_bytes -= _size(table)
            else:
                self._held.append((source, table))


def _size(table: TensorTable) -> int:
    return (
        len(table.packed_ids) + len(table.packed_stats) + len(table.packed_versions) + _TABLE_OVERHEAD_BYTES
    )
