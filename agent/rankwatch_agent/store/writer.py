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

from rankwatch.schema.agent import Signal
from rankwatch.schema.codec import pack
from rankwatch.schema.records import Batch
from rankwatch_agent.store.tables import (
    SCHEMA,
    STORE_SUFFIX,
    FindingRow,
    Tables,
    checksum,
    connect,
    kinds_column,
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


class Store(Tables):
    """Safe to share among threads."""

    def __init__(self, run_dir: Path, name: str) -> None:
        self.path = run_dir / f"{name}{STORE_SUFFIX}"
        self.damaged = set()
        self._lock = threading.RLock()
        try:
            run_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._connection = connect(self.path, "rw")
            # First, so that a store of a later format is left as it is.
            is_laid_out = self.format_version() > 0
            # Truncating the journal spares a shared file system's metadata server two calls a commit.
            self._connection.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL")
            if not is_laid_out:
                self._connection.executescript(SCHEMA)
        except (OSError, sqlite3.DatabaseError) as error:
            raise StoreUnwritable(f"{self.path}: {getattr(error, 'strerror', error)}") from error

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

    def sequences(self) -> dict[str, int]:
        """The last batch of each sender."""
        return dict(self.query("SELECT sender, sequence FROM senders"))

    def _insert(self, write: Write) -> None:
        for batch, packed in write.batches:
            if not batch.sender or self._advance(batch.sender, batch.sequence):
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


_SIZE_PRAGMAS = ("page_count", "freelist_count", "page_size")
