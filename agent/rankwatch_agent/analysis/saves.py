"""The saves of a stored run, and which of them is safe to resume from."""

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass, field

from rankwatch.schema.checkpoints import (
    GOOD_VERDICTS,
    SAVE,
    UNCHECKED,
    CheckpointChecked,
    FileStamp,
    LoadEnded,
    SaveBegan,
    SaveEnded,
)
from rankwatch.schema.findings import Finding
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.node.saves.location import is_remote, locate
from rankwatch_agent.store.run_folder import Run

# These stop a job and leave its weights as they were.
_HARMLESS_KINDS = ("hang", "rank_failure")
# Of several nodes' verdicts on one save, the later in this list stands.
_GRAVITY = (UNCHECKED, "valid", "unverified", "incomplete", "corrupt")


@dataclass
class Save:
    path: str
    attempt: int
    step: int
    start_ns: int
    holds_weights: bool
    # Where it is now; None if it is gone or has been written over.
    location: str | None = None
    ranks: list[int] = field(default_factory=list)
    seconds: float = 0.0
    size_bytes: int = 0
    verdict: str = UNCHECKED
    problems: list[str] = field(default_factory=list)
    can_resume: bool = True
    # Why it may hold a fault of training, however intact its files are.
    suspect: str | None = None
    stamp: FileStamp | None = None

    @property
    def good(self) -> bool:
        return self.verdict in GOOD_VERDICTS and self.suspect is None


@dataclass(frozen=True)
class Taint:
    """In one attempt, what was saved after `clean_step` may hold a fault."""

    clean_step: int
    clean_ns: int
    end_ns: int
    reason: str


def list_saves(run: Run) -> list[Save]:
    """Oldest first."""
    return _saves_and_taints(run)[0]


def last_good(saves: list[Save], before_step: int | None = None) -> Save | None:
    """The newest that is intact, still there and not suspect, as is every other file of its step."""
    spoiled = {(save.attempt, save.step) for save in saves if save.problems and save.location}
    usable = [
        save
        for save in saves
        if save.good
        and save.holds_weights
        and save.location
        and (save.attempt, save.step) not in spoiled
        and (before_step is None or save.step < before_step)
    ]
    return max(
        usable, key=lambda save: (save.can_resume, save.attempt, save.step, save.size_bytes), default=None
    )


class Veto:
    """Gives the reason, if a run has one, not to resume from the checkpoint at a path."""

    def __init__(self, run: Run) -> None:
        self._saves, self._taints = _saves_and_taints(run)

    def __call__(self, path: str) -> str | None:
        real = path if is_remote(path) else os.path.realpath(path)
        saves = [save for save in self._saves if save.location and _is_within(save.location, real)]
        # A copy has another place and time, and still its name.
        name = os.path.basename(real)
        saves = saves or [save for save in self._saves if name in save.path.split("/")[-2:]][-1:]
        for save in saves:
            if save.suspect or (save.verdict == "corrupt" and save.location):
                return save.suspect or f"the run found it corrupt: {save.problems[0]}"
        if saves or is_remote(path):
            return None
        modified_ns = os.stat(real).st_mtime_ns
        return next(
            (taint.reason for taint in self._taints.values() if taint.clean_ns < modified_ns <= taint.end_ns),
            None,
        )


def _is_within(location: str, path: str) -> bool:
    location = location if is_remote(location) else os.path.realpath(location)
    return location == path or location.startswith(path + "/")


def _saves_and_taints(run: Run) -> tuple[list[Save], dict[int, Taint]]:
    by_key: dict[tuple[int, str, int], Save] = {}
    loads: list[tuple[int, LoadEnded]] = []
    for source, record in run.records(SaveBegan, SaveEnded, LoadEnded, CheckpointChecked):
        if isinstance(record, LoadEnded):
            loads.append((source.attempt, record))
        elif isinstance(record, CheckpointChecked):
            if record.operation == SAVE and (save := by_key.get((source.attempt, record.path, record.step))):
                _note_verdict(save, record)
        elif isinstance(record, SaveBegan | SaveEnded):
            began = record.began if isinstance(record, SaveEnded) else record
            new = Save(began.path, source.attempt, began.step, began.start_ns, began.holds_weights)
            save = by_key.setdefault((source.attempt, began.path, began.step), new)
            if isinstance(record, SaveEnded):
                _note_end(save, source.rank, record)
    saves = sorted(by_key.values(), key=lambda save: (save.attempt, save.start_ns))
    newest_at = {save.path: save for save in saves}
    for save in saves:
        save.ranks = sorted(set(save.ranks))
        if save.stamp:
            save.location = locate(save.path, save.stamp)
        elif newest_at[save.path] is save and (is_remote(save.path) or os.path.exists(save.path)):
            save.location = save.path

    taints = _taints(run)
    for attempt, own in itertools.groupby(saves, key=lambda save: save.attempt):
        taint, loaded = taints.get(attempt), [load for of, load in loads if of == attempt]
        ancestor = next(
            (save for save in saves if save.suspect and any(_was_loaded(save, load) for load in loaded)), None
        )
        for save in own:
            if taint and save.step > taint.clean_step:
                save.suspect = taint.reason
            elif ancestor:
                save.suspect = f"its attempt resumed from {ancestor.path}, which may hold a fault"
    return saves, taints


def _was_loaded(save: Save, load: LoadEnded) -> bool:
    if load.error or load.start_ns < save.start_ns:
        return False
    if save.stamp and load.stamp and not save.stamp.name:
        return (save.stamp.inode, save.stamp.modified_ns) == (load.stamp.inode, load.stamp.modified_ns)
    return load.path == save.location


def _note_end(save: Save, rank: int | None, ended: SaveEnded) -> None:
    save.ranks += [] if rank is None else [rank]
    seconds = (ended.end_ns - save.start_ns) / 1e9
    if seconds >= save.seconds:
        save.seconds, save.stamp = seconds, ended.stamp or save.stamp


def _note_verdict(save: Save, checked: CheckpointChecked) -> None:
    if checked.verdict in _GRAVITY:
        save.verdict = max(save.verdict, checked.verdict, key=_GRAVITY.index)
    save.ranks += checked.ranks
    save.size_bytes = max(save.size_bytes, checked.size_bytes)
    save.can_resume &= checked.can_resume
    save.problems = list(
        dict.fromkeys([*save.problems, *(fault.describe(save.path) for fault in checked.faults)])
    )


def _harms_training(finding: Finding) -> bool:
    is_bad_save = finding.kind == "checkpoint" and finding.evidence.get("operation") == SAVE
    harms = finding.kind not in _HARMLESS_KINDS and (
        not is_bad_save or finding.evidence.get("cause") == "non_finite"
    )
    return harms and finding.severity == "critical"


def _taints(run: Run) -> dict[int, Taint]:
    """A check at step N reads the weights after a save at step N, and so vouches for that save."""
    findings = list(filter(_harms_training, run.findings()))
    if not findings:
        return {}
    # Attempt -> step -> when the first rank to finish that check did so.
    checks: dict[int, dict[int, int]] = defaultdict(dict)
    # Where some rank took no part, a check had no full vote.
    unchecked: set[tuple[int, int]] = set()
    starts: dict[int, int] = {}
    for source, record in run.records(StepRecord):
        assert isinstance(record, StepRecord)
        starts.setdefault(source.attempt, record.start_ns)
        if record.checked:
            checks[source.attempt].setdefault(record.step, record.end_ns)
        else:
            unchecked.add((source.attempt, record.step))
    taints: dict[int, Taint] = {}
    for finding in findings:
        times = checks[finding.attempt]
        before = [
            step
            for step, end_ns in times.items()
            if (finding.attempt, step) not in unchecked
            and (end_ns < finding.time_ns if finding.step is None else step < finding.step)
        ]
        clean_step = max(before, default=-1)
        if finding.attempt in taints and taints[finding.attempt].clean_step <= clean_step:
            continue
        fault = finding.kind + ("" if finding.step is None else f" at step {finding.step}")
        reason = (
            f"it was saved after step {clean_step}, the last clean check before {fault}"
            if before
            else f"no clean check came between it and {fault}"
        )
        later = (start_ns for attempt, start_ns in starts.items() if attempt > finding.attempt)
        first_ns = starts.get(finding.attempt, finding.time_ns)
        taints[finding.attempt] = Taint(
            clean_step, times.get(clean_step, first_ns), min(later, default=1 << 63), reason
        )
    return taints
