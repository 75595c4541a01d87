"""The one writer of a store."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rankwatch.schema.agent import Signal, open_own
from rankwatch.schema.codec import pack
from rankwatch.schema.records import Batch
from rankwatch.schema.tensors import TensorTable
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.tables import (
    SCHEMA,
    STORE_SUFFIX,
    FindingRow,
    Tables,
    checksum,
    connect,
    kinds_column,
    readable_version,
)


class StoreUnwritable(Exception):
    """Nothing of the write was kept. The disk is full, or has failed."""


@dataclass
class Write:
    """What goes into a store together, or not at all."""

    # Each batch, with its packed form where that is at hand: it may hold record types of a later release.
    batches: list[tuple[Batch, bytes | None]] = field(default_factory=list)
    # Signal, number of items, encoded request.
    otlp: list[tuple[Signal, int, bytes]] = field(default_factory=list)
    findings: list[FindingRow] = field(default_factory=list)
    is_stored: bool = False

    def __bool__(self) -> bool:
        return bool(self.batches or self.otlp or self.findings)

    def rough_bytes(self) -> int:
        """Of its large parts, with an allowance for ids, versions and half-filled pages."""
        tables = (one for batch, _ in self.batches for one in batch.records if isinstance(one, TensorTable))
        total = sum(len(table.packed_stats) for table in tables) + sum(len(body) for _, _, body in self.otlp)
        return total * 5 // 4


class Store(Tables):
    """Safe to share among threads. With `or_in_memory`, a file that cannot be made is no error."""

    def __init__(self, run_dir: Path, name: str, or_in_memory: bool = False) -> None:
        self.path = run_dir / f"{name}{STORE_SUFFIX}"
        self.damaged = set()
        self._lock = threading.RLock()
        self._connection = _in_memory()
        self._connection.executescript(SCHEMA)
        self._inode: int | None = None
        try:
            self._open_file()
        except StoreUnwritable:
            if not or_in_memory:
                raise

    @property
    def is_in_memory(self) -> bool:
        return self._inode is None

    def return_to_file(self) -> bool:
        """Makes sure that commits reach `path`. True if the file had been deleted, and was made again."""
        with contextlib.suppress(OSError):
            if self.path.stat().st_ino == self._inode:
                return False
        had_file = not self.is_in_memory
        try:
            return self._open_file() and had_file
        except CommandError as error:
            raise StoreUnwritable(str(error)) from error

    def move_to_memory(self) -> None:
        with self._lock:
            memory = _in_memory()
            try:
                self._connection.backup(memory)
            except sqlite3.DatabaseError:
                memory.executescript(SCHEMA)
            self._connection.close()
            self._connection, self._inode = memory, None

    def _open_file(self) -> bool:
        """Returns whether it is new. It then gets all that the store held: a deleted file is still open."""
        with self._lock, contextlib.ExitStack() as to_close:
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(open_own(self.path, 0))
                inode, file = self.path.stat().st_ino, connect(self.path, "rw")
                to_close.callback(file.close)
                # First, so that a store of a later format is left as it is.
                is_new = not readable_version(self.path, file.execute("PRAGMA user_version").fetchone()[0])
                # Truncating the journal spares a shared file system's metadata server two calls a commit.
                file.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL")
                if is_new:
                    self._connection.backup(file)
            except (OSError, sqlite3.DatabaseError) as error:
                raise StoreUnwritable(f"{self.path}: {getattr(error, 'strerror', error)}") from error
            to_close.pop_all()
            self._connection.close()
            self._connection, self._inode = file, inode
            return is_new

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._lock:
            return self._connection.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            try:
                with self._connection:
                    self._connection.execute("BEGIN")
                    yield
            except sqlite3.DatabaseError as error:
                self._connection.rollback()
                raise StoreUnwritable(f"{self.path}: {error}") from error

    def commit(self, *writes: Write) -> None:
        """On return they are on disk. Batches that the store already has are left out."""
        with self.transaction():
            for write in writes:
                self._insert(write)
        for write in writes:
            write.is_stored = True

    def absorb(self, other: "Store") -> None:
        """Adds all that `other` holds. Its findings go first, and stay if the rest has no room."""
        self.commit(Write(findings=other.findings()))
        with self.transaction():
            for columns, insert in _COPIES:
                self._connection.executemany(insert, other._connection.execute(f"SELECT {columns}"))

    def rewrite(self, row_id: int, batch: Batch) -> None:
        """Inside a transaction."""
        self.query("DELETE FROM records WHERE id = ?", row_id)
        if batch.records:
            body = pack(batch)
            row = (row_id, kinds_column(batch.records), checksum(body), body)
            self.query("INSERT INTO records VALUES (?, ?, ?, ?)", *row)

    def sequences(self) -> dict[str, int]:
        """The last batch of each sender."""
        return dict(self.query("SELECT sender, sequence FROM senders"))

    def _insert(self, write: Write) -> None:
        for batch, packed in write.batches:
            if (not batch.sender or self._advance(batch.sender, batch.sequence)) and (
                packed or batch.records
            ):
                body = packed or pack(batch)
                row = (kinds_column(batch.records), checksum(body), body)
                self.query("INSERT INTO records VALUES (NULL, ?, ?, ?)", *row)
        self._connection.executemany(
            "INSERT INTO otlp VALUES (NULL, ?, ?, ?, ?, ?)",
            ((signal, items, len(body), checksum(body), body) for signal, items, body in write.otlp),
        )
        self._connection.executemany(
            "INSERT INTO findings VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (id) DO UPDATE SET stored_ns = ?2, own = ?3, body = ?4",
            ((found.id, at_ns, own, msgspec.msgpack.encode(found)) for found, own, at_ns in write.findings),
        )

    def used_bytes(self) -> int:
        pages, free, size = (self.query(f"PRAGMA {name}")[0][0] for name in _SIZE_PRAGMAS)
        return (pages - free) * size

    def close(self, tidy: bool = True) -> None:
        with self._lock:
            # Leaving this mode removes the empty journal.
            with contextlib.suppress(sqlite3.DatabaseError):
                if tidy:
                    self.query("PRAGMA journal_mode = DELETE")
            self._connection.close()

    def _advance(self, sender: str, sequence: int) -> bool:
        sql = (
            "INSERT INTO senders VALUES (?1, ?2) "
            "ON CONFLICT (sender) DO UPDATE SET sequence = ?2 WHERE sequence < ?2"
        )
        return self._connection.execute(sql, (sender, sequence)).rowcount > 0


def _in_memory() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)


_SIZE_PRAGMAS = ("page_count", "freelist_count", "page_size")
_COPIES = (
    ("kinds, checksum, body FROM records ORDER BY id", "INSERT INTO records VALUES (NULL, ?, ?, ?)"),
    (
        "signal, items, size, checksum, body FROM otlp ORDER BY id",
        "INSERT INTO otlp VALUES (NULL, ?, ?, ?, ?, ?)",
    ),
    ("* FROM senders", "INSERT OR REPLACE INTO senders VALUES (?, ?)"),
    (
        "* FROM dropped",
        "INSERT INTO dropped VALUES (?1, ?2) ON CONFLICT (what) DO UPDATE SET count = count + ?2",
    ),
)
