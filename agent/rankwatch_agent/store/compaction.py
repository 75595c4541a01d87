"""Packs the older steps of a run at `auto`, a piece at a time, so that a week of them fits in a store."""

from collections import deque
from collections.abc import Hashable

from rankwatch.schema.records import Batch, Reading, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.packed_steps import pack_steps
from rankwatch_agent.store.tables import FORMAT_VERSION, holds_any
from rankwatch_agent.store.worth import BULK, PERIODIC
from rankwatch_agent.store.writer import Store

# Some minutes of a node of eight ranks, which take some tens of milliseconds to pack.
_PIECE_BYTES = 1 << 19
# The share of the size cap that the newest steps may take as they came.
_RECENT_SHARE = 1 / 64
_NEAR_STEPS = 2

# Tables do not count towards a piece.
_NEW_ROWS = f"""
SELECT id, CASE WHEN NOT ({holds_any((StepRecord,))}) THEN 0
    WHEN instr(kinds, ',TensorTable,') THEN min(length(body), 1000) ELSE length(body) END
FROM records WHERE id > ? ORDER BY id LIMIT 2000
"""


class Compaction:
    def __init__(self, store: Store, cap_bytes: int) -> None:
        self._store = store
        self._recent_pieces = max(int(cap_bytes * _RECENT_SHARE / _PIECE_BYTES), 1)
        # Each is the row before its first, and its last.
        self._pieces: deque[tuple[int, int]] = deque()
        self._after = self._seen = self._bytes = 0

    def advance(self) -> None:
        """Call it after each commit."""
        for row_id, size in self._store.query(_NEW_ROWS, self._seen):
            self._seen, self._bytes = row_id, self._bytes + size
            if self._bytes >= _PIECE_BYTES:
                # The first stays whole: two runs are compared from their start.
                if self._after:
                    self._pieces.append((self._after, row_id))
                self._after, self._bytes = row_id, 0
            elif self._after and not self._bytes:
                self._after = row_id
        if len(self._pieces) > self._recent_pieces:
            self._compact(*self._pieces.popleft())

    def _compact(self, after: int, last: int) -> None:
        store = self._store
        rows = dict(store.stored_batches((), after, last))
        steps = [one for batch in rows.values() for one in batch.records if isinstance(one, StepRecord)]
        if not steps or not all(step.automatic for step in steps):
            return
        marked = {
            row.finding.step + offset
            for row in store.findings()
            if row.finding.step is not None
            for offset in range(-_NEAR_STEPS, _NEAR_STEPS + 1)
        }
        marked.add(max(steps, key=lambda step: step.end_ns - step.start_ns).step)
        with store.transaction():
            store.query(f"PRAGMA user_version = {FORMAT_VERSION}")
            for row_id, records in _compacted(rows, marked).items():
                if records != rows[row_id].records:
                    store.rewrite(row_id, Batch(rows[row_id].source, records))


def _compacted(rows: dict[int, Batch], marked: set[int]) -> dict[int, list[Record]]:
    """Steps are packed where the first of them stood, and never move past a save or another such record."""
    latest = {
        _series(batch.source, record): record
        for batch in rows.values()
        for record in batch.records
        if isinstance(record, PERIODIC)
    }
    kept: dict[int, list[Record | list[StepRecord]]] = {row_id: [] for row_id in rows}
    open_runs: dict[Source, list[StepRecord]] = {}
    for row_id, batch in rows.items():
        for record in batch.records:
            if isinstance(record, StepRecord):
                if batch.source not in open_runs:
                    kept[row_id].append(open_runs.setdefault(batch.source, []))
                open_runs[batch.source].append(record)
            elif not isinstance(record, PERIODIC) or latest[_series(batch.source, record)] is record:
                kept[row_id].append(record)
                if not isinstance(record, BULK):
                    open_runs = {key: run for key, run in open_runs.items() if key.rank != batch.source.rank}

    def packed(steps: list[StepRecord]) -> Record:
        return pack_steps(steps, {at for at, step in enumerate(steps) if step.step in marked})

    return {
        row_id: [packed(item) if isinstance(item, list) else item for item in items]
        for row_id, items in kept.items()
    }


def _series(source: Source, record: Record) -> Hashable:
    if isinstance(record, Reading):
        return source, record.metric, tuple(record.attributes.items())
    return source, type(record)
