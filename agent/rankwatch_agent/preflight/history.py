"""The health history, one file for each node, and baseline files."""

import contextlib
import json
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from rankwatch.schema.agent import replace_file
from rankwatch_agent.errors import CommandError
from rankwatch_agent.preflight.results import FORMAT_VERSION, Check, Report
from rankwatch_agent.preflight.speed import Reference, references
from rankwatch_agent.store.sharing import share_file

T = TypeVar("T")

# Beside the run folders.
HISTORY_FOLDER = ".preflight"
KEPT_REPORTS = 50
# Fewer say too little about how far one run differs from the next.
_RUNS_TO_JUDGE_BY = 3
_MAX_FILE_BYTES = 256 * 2**20


class _Stored(msgspec.Struct):
    format: int
    reports: list[Report]


class History:
    def __init__(self, folder: Path, node: str, group: int | None = None) -> None:
        self._group = group
        self.path = folder / f"{quote(node, safe='')}.json"
        self._reports = read_history(self.path) if self.path.exists() else []

    def reference(self, check: Check) -> Reference | None:
        earlier = (
            old for report in self._reports for old in report.checks if old.device_id == check.device_id
        )
        return references(earlier, _RUNS_TO_JUDGE_BY).get(check.kind)

    def add(self, report: Report) -> None:
        self._reports = [*self._reports, report][-KEPT_REPORTS:]
        replace_file(self.path, msgspec.json.encode(_Stored(FORMAT_VERSION, self._reports)))
        if self._group is not None:
            # Stopping here would fail a healthy node.
            with contextlib.suppress(OSError):
                share_file(self.path, self._group)


def read_history(path: Path) -> list[Report]:
    """One node's reports, the oldest first."""
    return _read(path, _Stored, "health history").reports


def read_baseline(path: Path) -> dict[str, Reference]:
    found = references(_read(path, Report, "output of `rankwatch preflight --json`").checks, at_least=1)
    if not found:
        raise CommandError(f"{path} holds no passed check with a time")
    return found


def _read(path: Path, kind: type[T], what: str) -> T:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise CommandError(f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
    try:
        value = json.loads(content)
        version = value.get("format") if isinstance(value, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CommandError(f"{path} has format {version}; this rankwatch reads up to {FORMAT_VERSION}")
        return msgspec.convert(value, kind)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not the {what}: {error}") from error
