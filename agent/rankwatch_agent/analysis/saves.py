"""The saves of a stored run, and which of them is safe to resume from."""

import os
from dataclasses import dataclass, field
from typing import Any

from rankwatch.probes.save_notes import SaveNotes, content_keys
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
from rankwatch.schema.history import SaveId
from rankwatch_agent.analysis.history import GOOD, History, Standing, TrainingKey, inherited, worst
from rankwatch_agent.node.saves.location import is_remote, locate
from rankwatch_agent.store.run_folder import Run

# Of several nodes' verdicts on one save, the later in this list stands.
_GRAVITY = (UNCHECKED, "valid", "unverified", "incomplete", "corrupt")
_MAX_FILES_NOTED = 32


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
    standing: Standing = GOOD
    stamp: FileStamp | None = None
    training: int = 0
    # Its training's number in the attempt that first began it.
    line: int = 0
    content: list[str] = field(default_factory=list)

    @property
    def key(self) -> TrainingKey:
        return TrainingKey(self.attempt, self.training)

    @property
    def suspect(self) -> str | None:
        """Why it may hold a fault of training, however intact its files are."""
        return self.standing.reason

    @property
    def good(self) -> bool:
        return self.verdict in GOOD_VERDICTS and self.standing == GOOD

    @property
    def is_out_of_sight(self) -> bool:
        """Nothing is at its path: it was deleted, or this machine does not have that disk."""
        return self.location is None and not is_remote(self.path) and not os.path.lexists(self.path)

    def to_json(self) -> dict[str, Any]:
        """As `rankwatch checkpoint list --json` prints it."""
        facts = ("path", "location", "attempt", "training", "step", "verdict", "problems")
        standing = {"standing": self.standing.word, "reason": self.standing.reason}
        return {**{name: getattr(self, name) for name in facts}, **standing}


def list_saves(run: Run) -> list[Save]:
    """Oldest first."""
    return saves_of(History(run))


def last_good(saves: list[Save], before_step: int | None = None, out_of_sight: bool = False) -> Save | None:
    """The newest that is intact, good and still there, as is every other file of its step.

    Pass the saves of one training. With `out_of_sight`, it is the newest of those that cannot be seen here.
    """
    damaged = {(save.key, save.step) for save in saves if save.problems and (save.location or out_of_sight)}
    newest_at = {save.path: save for save in saves}
    usable = [
        save
        for save in saves
        if save.good
        and save.holds_weights
        and (save.is_out_of_sight and newest_at[save.path] is save if out_of_sight else save.location)
        and (save.key, save.step) not in damaged
        and (before_step is None or save.step < before_step)
    ]
    return max(
        usable, key=lambda save: (save.can_resume, save.attempt, save.step, save.size_bytes), default=None
    )


def where_to_resume(saves: list[Save]) -> str:
    """A sentence on the saves of one training."""
    if good := last_good(saves):
        return f"Last good checkpoint: {good.location} (step {good.step})"
    if unseen := last_good(saves, out_of_sight=True):
        return (
            f"The last good checkpoint was {unseen.path} (step {unseen.step}), but it is not visible"
            " from here: it is on another machine, or was moved or deleted."
        )
    if not any(save.holds_weights for save in saves):
        return "No save was seen, so there is no checkpoint to offer."
    if all(save.is_out_of_sight and not save.problems for save in saves) and any(
        save.standing == GOOD for save in saves
    ):
        return "Its saves were not verified and are not visible from here."
    return "No checkpoint is both whole and from before the fault."


class Veto:
    """Gives the reason, if a run has one, not to resume from the checkpoint at a path."""

    def __init__(self, run: Run, training: int | None = None) -> None:
        self._history = History(run)
        self._training = training
        self.saves = saves_of(self._history)

    def __call__(self, path: str) -> str | None:
        saves = self.saves_at(path)
        if self._training is not None and not any(save.line == self._training for save in saves):
            return f"it is not a save of training {self._training}"
        if reason := worst(*(save.standing for save in saves)).reason:
            return reason
        for save in saves:
            if save.verdict == "corrupt" and save.location:
                return f"the run found it corrupt: {save.problems[0]}"
        if saves:
            return None
        if others := self._made_by_other_runs(path):
            reasons = ((self._history.standing_of(save).reason, save.run) for save in others)
            return next((f"{reason} in the run {run}" for reason, run in reasons if reason), None)
        if is_remote(path):
            # Its time is not known, so it may be from the gap.
            return next((f"the run's record has a gap: {gap.why}" for gap in self._history.gaps), None)
        return self._history.standing_at(_modified_ns(path)).reason

    def _made_by_other_runs(self, path: str) -> list[SaveId]:
        """A job that was launched again under another name still has the saves of its earlier runs."""
        notes = SaveNotes(self._history.run.path.parent)
        real = path if is_remote(path) else os.path.realpath(path)
        found = filter(None, map(notes.find, [real, *_files_in(real)[:_MAX_FILES_NOTED]]))
        return [note.save for note in found if note.save.run != self._history.timeline.run]

    def out_of_sight(self) -> str | None:
        """Says so where the run has good saves, and none can be seen here."""
        saves = [save for save in self.saves if self._training in (None, save.line)]
        unseen = None if last_good(saves) else last_good(saves, out_of_sight=True)
        if unseen is None:
            return None
        return f"the run's last good save, {unseen.path} (step {unseen.step}), is not visible from here"

    def saves_at(self, path: str) -> list[Save]:
        """By place, and for a copy by content."""
        real = path if is_remote(path) else os.path.realpath(path)
        if saves := [save for save in self.saves if save.location and _is_within(save.location, real)]:
            return saves
        keys, name = set(content_keys(real)), os.path.basename(real)
        named = [save for save in self.saves if name in save.path.split("/")[-2:]]
        # Saves of a frozen model share some files, so the most in common wins, and then the name.
        shared = [save for save in self.saves if keys.intersection(save.content)]
        shared.sort(key=lambda save: (len(keys.intersection(save.content)), save in named, save.start_ns))
        # The first release recorded no content.
        return shared[-1:] or [save for save in named if not save.content and not self._history.gaps][-1:]


def _modified_ns(path: str) -> int:
    """A folder's own time does not change when its files are written again."""
    return max(os.stat(each).st_mtime_ns for each in [path, *_files_in(path)])


def _files_in(path: str) -> list[str]:
    return [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else []


def _is_within(location: str, path: str) -> bool:
    location = location if is_remote(location) else os.path.realpath(location)
    return location == path or location.startswith(path + "/")


def saves_of(history: History) -> list[Save]:
    """Oldest first."""
    by_key: dict[tuple[TrainingKey, str, int], Save] = {}
    by_number: dict[tuple[int, int | None, int, int], Save] = {}
    loads: list[tuple[TrainingKey, LoadEnded]] = []
    for source, record in history.run.records(SaveBegan, SaveEnded, LoadEnded, CheckpointChecked):
        key = TrainingKey(source.attempt, source.training)
        if isinstance(record, LoadEnded):
            loads.append((key, record))
        elif isinstance(record, CheckpointChecked):
            if record.operation == SAVE and (save := by_key.get((key, record.path, record.step))):
                _note_verdict(save, record)
        elif isinstance(record, SaveBegan | SaveEnded):
            began = record.began if isinstance(record, SaveEnded) else record
            # A save in the background can end after the next training has begun.
            own = (source.attempt, source.rank, began.number, began.start_ns)
            if own not in by_number:
                new = Save(began.path, source.attempt, began.step, began.start_ns, began.holds_weights)
                new.training, new.line = source.training, history.timeline.line(key)
                by_number[own] = by_key.setdefault((key, began.path, began.step), new)
            if isinstance(record, SaveEnded):
                _note_end(by_number[own], source.rank, record)
    saves = sorted(by_key.values(), key=lambda save: (save.attempt, save.start_ns))
    newest_at = {save.path: save for save in saves}
    for save in saves:
        save.ranks = sorted(set(save.ranks))
        if save.stamp:
            save.location = locate(save.path, save.stamp)
        elif newest_at[save.path] is save and (is_remote(save.path) or os.path.exists(save.path)):
            save.location = save.path
        save.standing = history.standing(save.key, save.step, save.start_ns)
    _inherit_through_files(history, saves, loads)
    return saves


def _inherit_through_files(
    history: History, saves: list[Save], loads: list[tuple[TrainingKey, LoadEnded]]
) -> None:
    """Where the ranks could not say which save a training went on from, any that it loaded counts."""
    restored = {key for key, training in history.timeline.trainings.items() if training.restores}
    for key, load in sorted(loads, key=lambda pair: (pair[0].attempt, pair[1].start_ns)):
        loaded = (save for save in saves if save.standing != GOOD and _was_loaded(save, load))
        if key not in restored and (ancestor := next(loaded, None)):
            for save in saves:
                if save.key == key and save.start_ns > load.start_ns:
                    save.standing = worst(save.standing, inherited(ancestor.standing, ancestor.path))


def _was_loaded(save: Save, load: LoadEnded) -> bool:
    if load.error or load.start_ns < save.start_ns:
        return False
    if save.stamp and load.stamp and not save.stamp.name:
        return (save.stamp.inode, save.stamp.modified_ns) == (load.stamp.inode, load.stamp.modified_ns)
    return load.path == save.location


def _note_end(save: Save, rank: int | None, ended: SaveEnded) -> None:
    save.ranks += [] if rank is None else [rank]
    save.content += [key for key in ended.content if key not in save.content]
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
