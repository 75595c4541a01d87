"""Reads a run folder. Every command that takes RUN starts here."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rankwatch.schema.agent import PRESENCE_SUFFIX, Signal
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Record, Source
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.gaps import Gap, gaps_of
from rankwatch_agent.store.presence import read_presence
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.spare import has_spare, spare_path
from rankwatch_agent.store.tables import STORE_SUFFIX

_WAIT_S = 60.0
_POLL_S = 0.05


class Run:
    """All attempts of a run, from all its nodes. Each call sees what has been stored by then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._readers: dict[Path, StoreReader] = {}

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def live(self) -> bool:
        """An agent is still at work."""
        return any(read_presence(path).phase != "done" for path in self._current_files())

    def stores(self) -> list[StoreReader]:
        """In order of attempt, then of node."""
        paths = [*self.path.glob(f"*{STORE_SUFFIX}")]
        paths += [spare_path(path) for path in paths if has_spare(path)]
        for path in paths:
            if path not in self._readers and (reader := StoreReader(path)).format_version():
                self._readers[path] = reader
        return [
            self._readers[path] for path in sorted(paths, key=_attempt_then_node) if path in self._readers
        ]

    def findings(self) -> list[Finding]:
        """The latest version of each, in the order in which they were found."""
        rows = [row for store in self.stores() for row in store.findings()]
        rows.sort(key=lambda row: row.stored_ns)
        latest = {(row.finding.attempt, row.finding.id): row.finding for row in rows}
        return sorted(latest.values(), key=lambda finding: (finding.attempt, finding.time_ns))

    def gaps(self) -> list[Gap]:
        """By attempt and time. Of those with one cause in one attempt, the earliest."""
        stores = {store.path: store for store in self.stores()}
        found = (
            gap for path in {*stores, *_agent_files(self.path)} for gap in gaps_of(path, stores.get(path))
        )
        earliest = {(gap.attempt, gap.why): gap for gap in sorted(found, reverse=True)}
        return sorted(earliest.values())

    def records(self, *types: type[Record]) -> Iterator[tuple[Source, Record]]:
        """Records of exactly these types, or of all. Each rank's come in order, one store after another."""
        return self.follow(*types).read()

    def follow(self, *types: type[Record]) -> "Follower":
        return Follower(self, types)

    def otlp(self, signal: Signal) -> Iterator[bytes]:
        """Encoded Export*ServiceRequest messages, as they are forwarded."""
        for store in self.stores():
            after = 0
            while rows := store.otlp(signal, after):
                yield from (row.body for row in rows if row.body)
                after = rows[-1].id

    def dropped(self) -> dict[str, int]:
        """What the size cap removed, such as {"tensor tables": 120}, and damaged batches met so far."""
        totals: Counter[str] = Counter()
        for store in self.stores():
            totals.update({**store.dropped(), "damaged batches": len(store.damaged)})
        return dict(+totals)

    def wait(self, timeout_s: float = _WAIT_S) -> None:
        """Returns when each agent has stored all its data, or has seen its ranks alive since this call."""
        deadline = time.monotonic() + timeout_s
        first_beats: dict[Path, int] = {}

        def is_settled(path: Path) -> bool:
            presence = read_presence(path)
            # The next beat may rest on a look at the ranks that came before this call; the one after cannot.
            if presence.phase == "watching":
                return abs(presence.beat - first_beats.setdefault(path, presence.beat)) >= 2
            return presence.phase in ("forwarding", "done")

        pending = self._current_files()
        while (pending := [path for path in pending if not is_settled(path)]) and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _current_files(self) -> list[Path]:
        """Where each agent writes now."""
        return [spare_path(path) if has_spare(path) else path for path in _agent_files(self.path)]


class Follower:
    """Each `read` gives the records stored since the last; the first gives all so far."""

    def __init__(self, run: Run, types: tuple[type[Record], ...]) -> None:
        self._run = run
        self._types = types
        self._positions: dict[Path, int] = {}

    def read(self) -> Iterator[tuple[Source, Record]]:
        for store in self._run.stores():
            last = store.last_batch_id()
            for row_id, batch in store.batches(self._types, self._positions.get(store.path, 0), last):
                self._positions[store.path] = row_id
                for record in batch.records:
                    if not self._types or type(record) in self._types:
                        yield batch.source, record
            self._positions[store.path] = last


def open_run(path: Path | str, wait: bool = True) -> Run:
    """`path` is a run folder, or a parent folder for its newest run."""
    path = Path(path).expanduser()
    if not path.is_dir():
        raise CommandError(f"{path} is not a run folder" if path.exists() else f"{path}: no such folder")
    children = list(path.iterdir())
    if not _agent_files(path):
        runs = [child for child in children if _agent_files(child) and not child.name.startswith(".")]
        if not runs:
            raise CommandError(f"{path} holds no run; watch a job with RANKWATCH=1 to make one")
        path = max(runs, key=_last_written)
    run = Run(path)
    if wait:
        run.wait()
    if not run.stores() and not run.live:
        raise CommandError(f"{path} holds no data: its agent stopped before it stored any")
    return run


def _agent_files(folder: Path) -> list[Path]:
    """One path for each agent. An agent that is starting has announced itself, but has no store yet."""
    found = (path for suffix in (STORE_SUFFIX, PRESENCE_SUFFIX) for path in folder.glob(f"*{suffix}"))
    return sorted({path.with_suffix(STORE_SUFFIX) for path in found})


def _last_written(folder: Path) -> float:
    """By the stores where there are any: an agent that only waits for a backend makes no run newer."""
    paths = (path if path.exists() else path.with_suffix(PRESENCE_SUFFIX) for path in _agent_files(folder))
    return max(path.stat().st_mtime for path in paths)


def _attempt_then_node(path: Path) -> tuple[int, str, str]:
    node, _, attempt = path.stem.rpartition(".")
    return len(attempt), attempt, node
