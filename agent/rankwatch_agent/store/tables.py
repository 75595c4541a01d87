"""The layout of a store, and the queries that its writer and its readers share.

A store is a SQLite file with one writer. It takes no file locks and has no WAL, since neither can be
trusted on NFS or Lustre: `reader.py` says how readers get by without.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from rankwatch.schema.agent import PackedSteps, Signal
from rankwatch.schema.codec import unpack
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Batch, Record
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.packed_steps import unpack_steps

# A store has format 1 until steps in it are packed, which a reader of that format would pass over.
FORMAT_VERSION = 2
STORE_SUFFIX = ".sqlite"

# Each body comes last in its row, so that a scan of the other columns does not read it.
SCHEMA = """
BEGIN;
CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, kinds TEXT, checksum INTEGER, body BLOB);
CREATE TABLE otlp (
    id INTEGER PRIMARY KEY AUTOINCREMENT, signal TEXT, items INTEGER, size INTEGER, checksum INTEGER,
    body BLOB
);
CREATE INDEX otlp_queue ON otlp (signal, id, items, size);
CREATE TABLE findings (id TEXT PRIMARY KEY, stored_ns INTEGER, own INTEGER, body BLOB);
CREATE TABLE senders (sender TEXT PRIMARY KEY, sequence INTEGER);
CREATE TABLE dropped (what TEXT PRIMARY KEY, count INTEGER);
PRAGMA user_version = 1;
COMMIT;
"""

# Reads are short, so that each fits between two commits of the writer.
_ROWS_PER_SCAN = 2000
_BYTES_PER_READ = 1 << 20


class OtlpRow(NamedTuple):
    id: int
    items: int
    # An Export*ServiceRequest, or None when the bytes on disk are not those that were written.
    body: bytes | None


class FindingRow(NamedTuple):
    finding: Finding
    # This agent reported it. Otherwise it is a copy of what another agent of the job reported.
    own: bool
    stored_ns: int


def connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}&nolock=1"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def readable_version(path: Path, version: int) -> int:
    if version > FORMAT_VERSION:
        raise CommandError(
            f"{path} has store format {version}, and this rankwatch reads up to {FORMAT_VERSION}: "
            "upgrade rankwatch"
        )
    return version


def checksum(body: bytes) -> int:
    return xxhash.xxh3_64_intdigest(body) >> 1


def kinds_column(records: Iterable[Record]) -> str:
    return f",{','.join(sorted({type(record).__name__ for record in records}))},"


def holds_any(types: Sequence[type[Record]]) -> str:
    """The SQL condition for a row of `records` that holds one of `types`. No types means all."""
    return " OR ".join(f"instr(kinds, ',{kind.__name__},')" for kind in types) or "1"


class Tables(ABC):
    path: Path
    # Ids of the rows of `records` that were passed over because their bytes had changed on disk.
    damaged: set[int]

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Any]: ...

    def format_version(self) -> int:
        """0 for a file whose writer has not laid it out yet."""
        return readable_version(self.path, self.query("PRAGMA user_version")[0][0])

    def findings(self) -> list[FindingRow]:
        rows = self.query("SELECT body, own, stored_ns FROM findings ORDER BY rowid")
        try:
            return [FindingRow(msgspec.msgpack.decode(body, type=Finding), *rest) for body, *rest in rows]
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            # Passing over it, as over a batch, could make a faulty run look clean.
            raise CommandError(f"{self.path} holds a finding that is damaged: {error}") from error

    def bytes_holding(self, kind: type[Record]) -> int:
        return self.query(f"SELECT coalesce(sum(length(body)), 0) FROM records WHERE {holds_any((kind,))}")[
            0
        ][0]

    def dropped(self) -> dict[str, int]:
        return dict(self.query("SELECT what, count FROM dropped"))

    def last_batch_id(self, types: Sequence[type[Record]] = ()) -> int:
        """Of those that hold one of `types`."""
        ((end,),) = self.query("SELECT coalesce(max(id), 0) FROM records")
        sql = f"SELECT max(id) FROM records WHERE id > ? AND id <= ? AND ({holds_any(types)})"
        while types and end > 0:
            if found := self.query(sql, end - _ROWS_PER_SCAN, end)[0][0]:
                return found
            end -= _ROWS_PER_SCAN
        return max(end, 0)

    def batches(self, types: Sequence[type[Record]], after: int, last: int) -> Iterator[tuple[int, Batch]]:
        """The batches with ids above `after` and up to `last` that hold one of `types`."""
        wants_steps = not types or StepRecord in types
        stored: list[type[Record]] = [*types, PackedSteps] if StepRecord in types else [*types]
        for row_id, batch in self.stored_batches(stored, after, last):
            if wants_steps:
                batch.records = [
                    record
                    for one in batch.records
                    for record in (unpack_steps(one) if isinstance(one, PackedSteps) else (one,))
                ]
            yield row_id, batch

    def stored_batches(
        self, types: Sequence[type[Record]], after: int, last: int
    ) -> Iterator[tuple[int, Batch]]:
        """With packed steps left packed."""
        matching = f"FROM records WHERE id > ? AND id <= ? AND ({holds_any(types)}) ORDER BY id"
        while after < last:
            scan_end = min(after + _ROWS_PER_SCAN, last)
            sizes = self.query(f"SELECT id, length(body) {matching}", after, scan_end)
            while sizes:
                taken = _fitting(sizes, _BYTES_PER_READ)
                rows = self.query(f"SELECT id, checksum, body {matching}", after, sizes[taken - 1][0])
                after, sizes = sizes[taken - 1][0], sizes[taken:]
                for row_id, expected, body in rows:
                    if checksum(body) == expected:
                        yield row_id, unpack(body)
                    else:
                        self.damaged.add(row_id)
            after = scan_end

    def otlp(self, signal: Signal, after: int, max_bytes: int = _BYTES_PER_READ) -> list[OtlpRow]:
        """The oldest requests above id `after`: as many as fit in `max_bytes`, and at least one."""
        queue = "FROM otlp INDEXED BY otlp_queue WHERE signal = ? AND id > ?"
        sizes = self.query(f"SELECT id, size {queue} ORDER BY id LIMIT {_ROWS_PER_SCAN}", signal, after)
        if not sizes:
            return []
        last = sizes[_fitting(sizes, max_bytes) - 1][0]
        rows = self.query(
            f"SELECT id, items, checksum, body {queue} AND id <= ? ORDER BY id", signal, after, last
        )
        return [
            OtlpRow(row_id, items, body if checksum(body) == expected else None)
            for row_id, items, expected, body in rows
        ]

    def items_after(self, signal: Signal, after: int) -> int:
        sql = "SELECT coalesce(sum(items), 0) FROM otlp WHERE signal = ? AND id > ?"
        return self.query(sql, signal, after)[0][0]


def _fitting(sizes: list[tuple[int, int]], max_bytes: int) -> int:
    total = 0
    for taken, (_, size) in enumerate(sizes):
        total += size
        if total > max_bytes:
            return max(taken, 1)
    return len(sizes)
