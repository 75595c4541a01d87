"""Bad saves, loads that restored the wrong bits, and ranks that write over each other."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from rankwatch.schema.checkpoints import SAVE, CheckpointChecked, SaveEnded
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known
from rankwatch_agent.detect.wording import and_more_tensors

_MAX_REMEMBERED = 100_000
# A cause of its own: the loss of the last checkpoint is news, however the NaN came about.
_LAST_GOOD_LOST = "last_good_lost"


class BadCheckpoint(Detector):
    wants = (CheckpointChecked, SaveEnded)
    # So that the agents of several nodes, who may all see one fault, give one finding.
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._reported: set[tuple[Any, ...]] = set()
        # Path -> the step of the finite weights there, or None once they are not.
        self._finite_at: dict[str, int | None] = {}

    def observe(self, source: Source, record: CheckpointChecked | SaveEnded) -> Iterable[Finding]:
        return self._on_save(source, record) if isinstance(record, SaveEnded) else self._on_verdict(record)

    def _on_save(self, source: Source, ended: SaveEnded) -> Iterator[Finding]:
        """Waits for no reading of the file: a job that saves often has written over it again by then."""
        path, step = ended.began.path, ended.began.step
        if not ended.content or len(self._finite_at) >= _MAX_REMEMBERED:
            return
        earlier = self._finite_at.get(path, -1)
        self._finite_at[path] = None if ended.non_finite_weight else step
        is_only = ended.non_finite_weight and all(each is None for each in self._finite_at.values())
        if is_only and ended.replaces and earlier is not None:
            replaced = None if earlier < 0 else earlier
            yield from self._last_good_lost(known(source.rank), path, step, replaced, ended.non_finite_weight)

    def _last_good_lost(
        self, ranks: list[int], path: str, step: int, replaced_step: int | None, tensor: str | None
    ) -> Iterator[Finding]:
        if (_LAST_GOOD_LOST,) in self._reported:
            return
        self._reported |= {(_LAST_GOOD_LOST,), ("non_finite",)}
        replaced = (
            "the checkpoint that was there" if replaced_step is None else f"the save of step {replaced_step}"
        )
        what = (
            f"the save {path} holds non-finite weights ({tensor}) and took the place of {replaced}."
            " No good checkpoint of this run remains. Keep several, or set RANKWATCH_HALT=critical to stop"
            " before such a save."
        )
        evidence = {"operation": SAVE, "path": path, "verdict": "corrupt", "cause": _LAST_GOOD_LOST}
        evidence_of_loss = {**evidence, "replaced_step": replaced_step, "last_good": None}
        yield self.finding("checkpoint", "critical", ranks, step, what, evidence_of_loss, tensor)

    def _on_verdict(self, checked: CheckpointChecked) -> Iterator[Finding]:
        if not checked.faults:
            return
        first = checked.faults[0]
        is_weights_save = checked.operation == SAVE and checked.holds_weights
        if is_weights_save and first.cause == "non_finite" and checked.replaced_step is not None:
            yield from self._last_good_lost(
                checked.ranks, checked.path, checked.step, checked.replaced_step, first.tensor
            )
        # Once weights are non-finite, every later save is.
        key = (
            (first.cause,) if first.cause == "non_finite" else (checked.operation, checked.path, checked.step)
        )
        if key in self._reported:
            return
        self._reported.add(key)
        ranks = known(*{fault.rank for fault in checked.faults}) or checked.ranks
        evidence: dict[str, Any] = {
            "operation": checked.operation,
            "path": checked.path,
            "verdict": checked.verdict,
            "cause": first.cause,
            "problems": [fault.describe(checked.path) for fault in checked.faults],
            "last_good": checked.last_good,
        }
        if first.element is not None:
            evidence |= {"element": first.element, "bits": list(first.bits)}
        more = len(checked.faults) - 1
        what = first.describe(checked.path) + (f" (and {more} more)" if more else "")
        what = f"{_headline(checked)}: {what}. {_advice(checked)}"
        yield self.finding(
            "checkpoint", _severity(checked), ranks, checked.step, what, evidence, first.tensor
        )


def _severity(checked: CheckpointChecked) -> Severity:
    first = checked.faults[0]
    if checked.operation != SAVE:
        # These can also come of an edit that was meant.
        may_be_meant = first.cause in ("changed", "restore") and first.element is None
        return "warning" if may_be_meant or checked.verdict != "corrupt" else "critical"
    is_grave = checked.verdict == "corrupt" or checked.last_good is None
    return "critical" if checked.holds_weights and is_grave else "warning"


def _headline(checked: CheckpointChecked) -> str:
    cause = checked.faults[0].cause
    if checked.operation != SAVE:
        return (
            f"a bad restore from {checked.path}"
            if cause in ("memory", "restore")
            else f"loaded {checked.path}, which is {checked.verdict}"
        )
    is_torn = cause == "memory" and checked.steps_during_save
    return f"the save {checked.path} is {'torn' if is_torn else checked.verdict}"


def _advice(checked: CheckpointChecked) -> str:
    if checked.operation != SAVE:
        return "Start again, from an earlier checkpoint if `rankwatch checkpoint verify` fails on this one."
    advice = ""
    if checked.faults[0].cause == "memory" and checked.steps_during_save:
        advice = "Training went on while it was written: copy the state before a background save. "
    if not checked.holds_weights:
        return f"{advice}Do not rely on this file."
    return advice + (
        f"The last good one is {checked.last_good}."
        if checked.last_good
        else "No good checkpoint of this run remains."
    )


class MissingTensors(Detector):
    """A file with most of the model lacks trained tensors, and no other file of its step may have them."""

    wants = (SaveEnded,)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # Step -> rank -> its saves of weights.
        self._saves: dict[int, dict[int | None, list[SaveEnded]]] = {}
        self._has_reported = False

    def observe(self, source: Source, ended: SaveEnded) -> Iterable[Finding]:
        if ended.content and not self._has_reported and len(self._saves) < _MAX_REMEMBERED:
            self._saves.setdefault(ended.began.step, {}).setdefault(source.rank, []).append(ended)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        # A step can count as settled between two of its saves, when a rank asks for a verdict before one.
        for due in sorted(each for each in self._saves if each < step):
            for rank, saves in self._saves.pop(due).items():
                if all(save.lacks for save in saves) and not self._has_reported:
                    self._has_reported = True
                    yield self._finding(rank, saves[0])

    def finish(self) -> Iterator[Finding]:
        return self.settle(max(self._saves, default=0) + 1)

    def _finding(self, rank: int | None, save: SaveEnded) -> Finding:
        path, names = save.began.path, save.lacks
        what = (
            f"the save {path} lacks {and_more_tensors(names[0], len(names))}, which the job trains. Look at"
            " the code that filters or deduplicates the state_dict before the save. If this is meant,"
            " RANKWATCH_IGNORE=missing_tensors silences it."
        )
        evidence = {
            "operation": SAVE,
            "path": path,
            "cause": "missing",
            "rule": "missing_tensors",
            "tensors": names,
        }
        return self.finding("checkpoint", "warning", [rank], save.began.step, what, evidence, names[0])


class Overwrites(Detector):
    wants = (SaveEnded,)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # (step, node unless the storage is shared, file) -> its writers.
        self._writers: dict[tuple[int, str, str], set[int | None]] = {}
        self._has_reported = False

    def observe(self, source: Source, ended: SaveEnded) -> Iterable[Finding]:
        began = ended.began
        for file in ended.files if not self._has_reported and len(self._writers) < _MAX_REMEMBERED else ():
            key = (
                began.step,
                "" if ended.shared_storage else source.node,
                posixpath.join(began.path, file).rstrip("/"),
            )
            self._writers.setdefault(key, set()).add(source.rank)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for key in [key for key in self._writers if key[0] <= step]:
            ranks = known(*self._writers.pop(key))
            # The code that does it once does it at every save.
            if len(ranks) > 1 and not self._has_reported:
                self._has_reported = True
                what = (
                    f"wrote over each other in {key[2]}."
                    " It may hold any one's state, or a mix. Save on one rank, or give each its own file."
                )
                evidence = {"operation": SAVE, "path": key[2], "cause": "overwritten"}
                yield self.finding("checkpoint", "warning", ranks, key[0], what, evidence)

    def finish(self) -> Iterator[Finding]:
        return self.settle(max((key[0] for key in self._writers), default=0))
