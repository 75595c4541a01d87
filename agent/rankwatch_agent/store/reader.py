"""Reads a store while its agent, on any host, may be writing to it. A reader never delays the writer."""

import shutil
import sqlite3
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.presence import read_presence
from rankwatch_agent.store.tables import Tables, connect

_PATIENCE_S = 30.0
_RETRY_S = 0.003


class StoreReader(Tables):
    """Without locks a query can overlap a commit. SQLite notices that afterwards, and it is run again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = set()
        self._copied = False
        self._open(path, "ro")

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                return self._query_between_commits(sql, parameters)
            except sqlite3.DatabaseError as error:
                cause = error
            if read_presence(self.path).phase != "done" and time.monotonic() < deadline:
                time.sleep(_RETRY_S)
            elif self._journal.exists() and not self._copied:
                self._recover_in_a_copy()
            else:
                # The writer may have made its last commit, and left, during the attempt above.
                try:
                    return self._query_between_commits(sql, parameters)
                except sqlite3.DatabaseError:
                    raise CommandError(f"{self.path} cannot be read: {cause}") from cause

    def _query_between_commits(self, sql: str, parameters: tuple[Any, ...]) -> list[Any]:
        before = self._connection.execute("PRAGMA data_version").fetchall()
        rows = self._connection.execute(sql, parameters).fetchall()
        if self._connection.execute("PRAGMA data_version").fetchall() != before:
            raise sqlite3.OperationalError("its agent writes without a pause")
        return rows

    @property
    def _journal(self) -> Path:
        return self.path.with_name(f"{self.path.name}-journal")

    def _recover_in_a_copy(self) -> None:
        """The writer died inside a commit. If it only seems dead, a rollback in place ruins the file."""
        folder = Path(tempfile.mkdtemp(prefix="rankwatch-recovered-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for original in (self._journal, self.path):
            shutil.copyfile(original, folder / original.name)
        self._copied = True
        self._open(folder / self.path.name, "rw")

    def _open(self, path: Path, mode: str) -> None:
        try:
            self._connection = connect(path, mode)
        except sqlite3.DatabaseError as error:
            raise CommandError(f"{self.path} cannot be read: {error}") from error
        weakref.finalize(self, self._connection.close)
