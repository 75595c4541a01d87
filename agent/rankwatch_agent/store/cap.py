"""Keeps a store under its size cap, by giving up the least valuable data first."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from rankwatch.schema.agent import SIGNALS, PackedSteps, Signal
from rankwatch.schema.records import Batch, Record
from rankwatch.schema.tensors import TensorTable
from rankwatch_agent.store.worth import BULK
from rankwatch_agent.store.writer import Store

DELIVERED = "OTLP items that no destination was waiting for"
TABLES = "tensor tables"
UNDELIVERED = "OTLP items not yet delivered"
STEPS = "step records and readings"
OTHER = "other records"
FINDINGS = "findings"

# Freeing a tenth at a time keeps this off the path of most commits.
_TARGET = 0.9
_ROWS_AT_A_TIME = 16
_OF_STEPS = tuple(kind for kind in BULK if kind is not TensorTable)
_EVERYTHING = dict.fromkeys(SIGNALS, 2**63 - 1)


class SizeCap:
    """Within each class the oldest goes first. The file does not shrink: new rows reuse the space."""

    def __init__(self, store: Store, cap_bytes: int) -> None:
        self._store = store
        self._cap_bytes = cap_bytes
        # For each class of records, the row up to which none is left.
        self._thinned: Counter[str] = Counter()

    def enforce(self, delivered: Mapping[Signal, int], coming_bytes: int = 0) -> Counter[str]:
        """`delivered` is the last row of each signal that all destinations have. Returns what went."""
        dropped: Counter[str] = Counter()
        # Rows take more room than their bytes, in part-filled pages and in the index.
        cap_bytes = self._cap_bytes - min(coming_bytes + self._cap_bytes // 64, self._cap_bytes // 8)
        if self._store.used_bytes() <= cap_bytes:
            return dropped
        order: list[tuple[str, Callable[[], int | None]]] = [
            (DELIVERED, partial(self._delete_otlp, delivered)),
            (TABLES, partial(self._thin, TABLES, (TensorTable,))),
            (UNDELIVERED, partial(self._delete_otlp, _EVERYTHING)),
            (STEPS, partial(self._thin, STEPS, _OF_STEPS)),
            (OTHER, partial(self._thin, OTHER, ())),
            (FINDINGS, self._delete_newest_finding),
        ]
        with self._store.transaction():
            for what, drop_some in order:
                while self._store.used_bytes() > cap_bytes * _TARGET and (count := drop_some()) is not None:
                    dropped[what] += count
            for what, count in dropped.items():
                self._note(what, count)
        return dropped

    def make_room(self, delivered: Mapping[Signal, int]) -> None:
        """For a disk that is full below the cap. One row a commit, since the journal needs room too."""
        for _ in range(_ROWS_AT_A_TIME):
            with self._store.transaction():
                if (count := self._delete_otlp(delivered)) is None:
                    return
                self._note(DELIVERED, count)

    def _note(self, what: str, count: int) -> None:
        sql = "INSERT INTO dropped VALUES (?1, ?2) ON CONFLICT (what) DO UPDATE SET count = count + ?2"
        self._store.query(sql, what, count)

    def _delete_otlp(self, up_to: Mapping[Signal, int]) -> int | None:
        sql = "SELECT id, items FROM otlp WHERE signal = ? AND id <= ? ORDER BY id LIMIT 1"
        oldest = min((row for limit in up_to.items() for row in self._store.query(sql, *limit)), default=None)
        if oldest is None:
            return None
        self._store.query("DELETE FROM otlp WHERE id = ?", oldest[0])
        return oldest[1]

    def _thin(self, what: str, types: tuple[type[Record], ...]) -> int | None:
        """Rewrites the oldest batches that hold `types` without them. No types means all."""
        after, last = self._thinned[what], self._store.last_batch_id()
        if after >= last:
            return None
        end = min(after + _ROWS_AT_A_TIME, last)
        count = 0
        for row_id, batch in self._store.stored_batches(types, after, end):
            kept = [one for one in batch.records if types and (type(one) not in types or _is_initial(one))]
            count += _count(batch.records) - _count(kept)
            self._store.rewrite(row_id, Batch(batch.source, kept, batch.sequence))
        self._thinned[what] = end
        return count

    def _delete_newest_finding(self) -> int | None:
        """The first findings name the cause, so here the newest goes."""
        ((newest,),) = self._store.query("SELECT max(rowid) FROM findings")
        if newest is None:
            return None
        self._store.query("DELETE FROM findings WHERE rowid = ?", newest)
        return 1


def _count(records: list[Record]) -> int:
    return sum(record.count if isinstance(record, PackedSteps) else 1 for record in records)


def _is_initial(record: Record) -> bool:
    """Comparing two runs starts from the weights that each began with."""
    return isinstance(record, TensorTable) and record.step == 0
