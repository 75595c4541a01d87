"""Deletes old runs, file by file, so that nothing of anyone else's goes with them."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rankwatch.schema.agent import PRESENCE_SUFFIX, SIGNALS
from rankwatch_agent.analysis.fleet.archive import Archive
from rankwatch_agent.analysis.fleet.files import our_files, stamp, stores_in
from rankwatch_agent.analysis.fleet.summary import summarise
from rankwatch_agent.analysis.fleet.survey import forget_summary
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.spare import has_spare, remove_spare, spare_path

_TABLES = {"records", "otlp", "findings", "senders"}


class Pruned(msgspec.Struct):
    run: str
    # On a dry run, whether it would be.
    deleted: bool
    freed_bytes: int = 0
    # Why it stays.
    reason: str | None = None
    # Others' files, which stay in its folder.
    left: list[str] = []


def prune(parent: Path, older_than_s: float, undelivered: bool, dry_run: bool) -> Iterator[Pruned]:
    """One result for each run that is old enough."""
    if _our_stores(parent):
        raise CommandError(f"{parent} is a run folder: give the folder that holds the runs")
    before_ns = time.time_ns() - int(older_than_s * 1e9)
    for folder in sorted(parent.glob("[!.]*")):
        try:
            if folder.is_dir() and not folder.is_symlink():
                yield from _prune_run(folder, before_ns, undelivered, dry_run)
        except (CommandError, OSError) as error:
            # A folder that this user cannot open is someone else's.
            if not (isinstance(error, PermissionError) and error.filename == str(folder)):
                yield Pruned(folder.name, False, reason=str(getattr(error, "strerror", error)))


def _prune_run(folder: Path, before_ns: int, undelivered: bool, dry_run: bool) -> Iterator[Pruned]:
    seen = stamp(folder)
    if any(written_ns > before_ns for _, _, written_ns in seen) or not (stores := _our_stores(folder)):
        return
    if not undelivered and not Run(folder).live and (waiting := sum(map(_undelivered, stores))):
        reason = f"{waiting:,} items are not delivered: run `rankwatch flush`, or give --undelivered"
        yield Pruned(folder.name, False, reason=reason)
        return
    summary = None if dry_run or Run(folder).live else summarise(folder)
    files = our_files(folder, stores)
    # Asked last, since a job may have started again under this name while its run was read.
    if Run(folder).live or stamp(folder) != seen:
        yield Pruned(folder.name, False, reason="it is live")
        return
    freed = sum(path.stat().st_size for path in files)
    inner = {path.parent for path in files} - {folder}
    emptied = [place for place in inner if set(place.iterdir()) <= set(files)]
    left = sorted(path.name for path in set(folder.iterdir()).difference(files, emptied))
    if summary:
        # These say only "done". On a full disk, the summary needs their room.
        for path in files:
            if path.suffix == PRESENCE_SUFFIX:
                path.unlink()
        Archive(folder.parent).keep(summary, like=stores[0])
        for path in set(files).difference(stores):
            path.unlink(missing_ok=True)
        # The stores go last: a prune that is interrupted knows the folder by them.
        for path in stores:
            remove_spare(path)
            path.unlink(missing_ok=True)
        forget_summary(folder)
        for place in (*emptied, folder):
            with contextlib.suppress(OSError):
                place.rmdir()
    yield Pruned(folder.name, True, freed, left=left)


def _our_stores(folder: Path) -> list[Path]:
    """A name proves nothing. One that cannot be read raises, since it may hold evidence."""

    def is_ours(path: Path) -> bool:
        if not path.stat().st_size:
            return path.with_suffix(PRESENCE_SUFFIX).exists() or has_spare(path)
        return {name for (name,) in StoreReader(path).query("SELECT name FROM sqlite_master")} >= _TABLES

    return [path for path in stores_in(folder) if path.is_file() and not path.is_symlink() and is_ours(path)]


def _undelivered(store: Path) -> int:
    """What the destinations of its job have not had. A job with none has nothing waiting."""
    cursors = _cursors(store)
    waiting = _items_after(store, cursors)
    if has_spare(store):
        # No agent forwards from a spare; only `rankwatch flush` does.
        waiting += _items_after(spare_path(store), dict.fromkeys(cursors, 0) | _cursors(spare_path(store)))
    return waiting


def _cursors(store: Path) -> dict[str, int]:
    try:
        return msgspec.json.decode(store.with_suffix(".cursors").read_bytes(), type=dict[str, int])
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise CommandError("what was delivered is not known: give --undelivered") from error


def _items_after(store: Path, cursors: dict[str, int]) -> int:
    if not cursors or not (reader := StoreReader(store)).format_version():
        return 0
    furthest_behind = {
        signal: min(positions)
        for signal in SIGNALS
        if (positions := [position for lane, position in cursors.items() if lane.startswith(f"{signal} ")])
    }
    return sum(reader.items_after(signal, position) for signal, position in furthest_behind.items())
