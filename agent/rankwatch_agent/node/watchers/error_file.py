"""Writes the tracebacks of the ranks' own errors to a plain file, for a bug report."""

import contextlib

from rankwatch.schema.agent import store_name
from rankwatch.schema.records import Coverage, Source
from rankwatch_agent.node.watcher import WatchContext, Watcher

_MAX_TRACEBACKS = 100
_MAX_CHARS = 32_000


class ErrorFile(Watcher):
    wants = (Coverage,)
    period_s = 3600.0

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        own = context.source
        self._path = context.run_dir / f"{store_name(own.node, own.attempt)}.errors.txt"
        self._written: set[str] = set()

    def observe(self, source: Source, record: Coverage) -> None:
        for part, traceback in record.tracebacks.items():
            entry = f"{part}\n{traceback}"[:_MAX_CHARS]
            if entry not in self._written and len(self._written) < _MAX_TRACEBACKS:
                # After a full disk, the rank's next record brings the traceback again.
                with contextlib.suppress(OSError):
                    with self._path.open("a", encoding="utf-8") as file:
                        file.write(f"First on rank {source.rank or 0}, in {entry}\n\n")
                    self._written.add(entry)
