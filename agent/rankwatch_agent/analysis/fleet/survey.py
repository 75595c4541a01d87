"""Reads all that some folders hold about a fleet."""

import contextlib
import hashlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rankwatch.safety.scratch import private_folder
from rankwatch.schema.agent import replace_file
from rankwatch_agent.analysis.fleet.archive import Archive, read_summary
from rankwatch_agent.analysis.fleet.files import Stamp, stamp, stores_in
from rankwatch_agent.analysis.fleet.summary import Evidence, RunSummary, summarise
from rankwatch_agent.errors import CommandError
from rankwatch_agent.preflight.history import HISTORY_FOLDER, read_history
from rankwatch_agent.preflight.pairing import blames_either_side
from rankwatch_agent.preflight.results import Report

# A run that takes this long to read is remembered until its stores change.
CACHE_FROM_S = 0.005
_RUNS_PER_PROCESS = 32
_MAX_PROCESSES = 8


@dataclass
class Survey:
    # The oldest first.
    runs: list[RunSummary] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    evidence: set[Evidence] = field(default_factory=set)
    # Host -> when it was last repaired.
    repairs: dict[str, int] = field(default_factory=dict)
    # Why each thing that could not be read was not.
    unread: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (CommandError, OSError) as error:
            self.unread.append(why_unread(path, error))


def survey(folders: Sequence[Path], histories: Sequence[Path] = ()) -> Survey:
    """Each of `folders` is a run folder, or a parent of some."""
    found, summaries, histories = Survey(), [], [*histories]
    run_folders: dict[Path, None] = {}
    for folder in dict.fromkeys(folder.expanduser().resolve() for folder in folders):
        is_run = bool(stores_in(folder))
        archive = Archive(folder.parent if is_run else folder)
        for host, time_ns in archive.repairs().items():
            found.repairs[host] = max(time_ns, found.repairs.get(host, 0))
        for child in [folder] if is_run else sorted(folder.glob("[!.]*")):
            with found.reading(child):
                if child.is_dir() and stores_in(child):
                    run_folders[child.resolve()] = None
        if not is_run:
            histories += [folder / HISTORY_FOLDER] if (folder / HISTORY_FOLDER).is_dir() else []
            for path in archive.summaries():
                with found.reading(path):
                    summaries.append(read_summary(path))
    for result in _read_runs(list(run_folders)):
        if isinstance(result, str):
            found.unread.append(result)
        # Otherwise no rank was ever heard of, or the file only has a store's name.
        elif result.hosts or result.criticals or result.warnings or result.state == "running":
            summaries.append(result)
    for summary in summaries:
        found.hosts.update(summary.hosts)
        found.evidence.update(summary.evidence)
    # A copy of a run is the same run, and its folder is preferred to what a prune kept.
    distinct = {(summary.started_ns, summary.name): summary for summary in summaries}
    found.runs = [distinct[key] for key in sorted(distinct)]
    for folder in histories:
        _add_history(found, folder)
    return found


def why_unread(path: Path, error: Exception) -> str:
    return f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)


def _read_runs(folders: list[Path]) -> list[RunSummary | str]:
    processes = min(len(folders) // _RUNS_PER_PROCESS, os.cpu_count() or 1, _MAX_PROCESSES)
    if processes < 2:
        return list(map(_read_run, folders))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_read_run, folders, chunksize=8))


def _read_run(folder: Path) -> RunSummary | str:
    try:
        return _summary(folder)
    except (CommandError, OSError) as error:
        return why_unread(folder, error)


def _cache_of(folder: Path) -> Path:
    return private_folder() / f"summary-{hashlib.blake2b(os.fsencode(folder), digest_size=12).hexdigest()}"


def forget_summary(folder: Path) -> None:
    with contextlib.suppress(OSError):
        _cache_of(folder.resolve()).unlink()


def _summary(folder: Path) -> RunSummary:
    # With this code's age, since another release may weigh the same findings differently.
    now: Stamp = [*stamp(folder), ("", 0, Path(__file__).stat().st_mtime_ns)]
    cached = _cache_of(folder)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        then, summary = msgspec.json.decode(cached.read_bytes(), type=tuple[Stamp, RunSummary])
        if then == now:
            return summary
    began_s = time.thread_time()
    summary = summarise(folder)
    if summary.state != "running" and time.thread_time() - began_s >= CACHE_FROM_S:
        with contextlib.suppress(OSError, UnicodeEncodeError):
            replace_file(cached, msgspec.json.encode((now, summary)))
    return summary


def _add_history(found: Survey, folder: Path) -> None:
    for path in sorted(folder.expanduser().glob("[!.]*.json")):
        with found.reading(path):
            reports = read_history(path)
            found.hosts.update(check.host for report in reports for check in report.checks if check.host)
            found.evidence.update(_standing_failures(reports))


def _standing_failures(reports: list[Report]) -> Iterator[Evidence]:
    """A later pass clears a failure, but not a wrong result: a faulty device passes most short tests."""
    passed: set[tuple[str, str]] = set()
    has_passed_all = False
    for report in reversed(reports):
        for check in report.checks:
            is_cleared = (check.name, check.device) in passed or (has_passed_all and check.name == "devices")
            if check.status == "fail" and check.host and (check.fault == "wrong" or not is_cleared):
                yield Evidence(
                    host=check.host,
                    device=check.device_id if check.device.startswith("cuda") else check.device,
                    kind="preflight",
                    weight="hint" if blames_either_side(check) else "proof",
                    time_ns=report.time_ns,
                    message=f"{check.subject}, {check.name} failed: {check.detail}",
                )
        passed.update((check.name, check.device) for check in report.checks if check.status == "pass")
        has_passed_all |= report.verdict == "pass"
