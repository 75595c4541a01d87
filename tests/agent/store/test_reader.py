"""A reader that meets a commit waits for it, and does not go on with a copy that never changes."""

import contextlib
import sqlite3

import msgspec

from rankwatch.schema.agent import PRESENCE_SUFFIX, Presence
from rankwatch_agent.store.reader import StoreReader


def test_a_reader_that_meets_the_first_commit_of_a_starting_agent_sees_later_ones(tmp_path, monkeypatch):
    path = tmp_path / "node.0.sqlite"
    path.with_suffix(PRESENCE_SUFFIX).write_bytes(msgspec.json.encode(Presence("starting")))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("CREATE TABLE rows (id)")
        reader = StoreReader(path)
        journal = path.with_name(f"{path.name}-journal")
        journal.touch()

        def overlap_a_commit(*_):
            monkeypatch.undo()
            raise sqlite3.OperationalError("its agent writes without a pause")

        monkeypatch.setattr(reader, "_query_between_commits", overlap_a_commit)
        assert reader.query("SELECT id FROM rows") == []
        journal.unlink()
        writer.execute("INSERT INTO rows VALUES (1)")

    assert reader.query("SELECT id FROM rows") == [(1,)]
