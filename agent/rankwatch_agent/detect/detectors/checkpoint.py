"""Bad saves, loads that restored the wrong bits, and ranks that write over each other."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from rankwatch.schema.checkpoints import SAVE, CheckpointChecked, SaveEnded
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known

_MAX_REMEMBERED = 100_000


class BadCheckpoint(Detector):
    wants = (CheckpointChecked,)
    # So that the agents of several nodes, who may all see one fault, give one finding.
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._reported: set[tuple[Any, ...]] = set()

    def observe(self, source: Source, checked: CheckpointChecked) -> Iterable[Finding]:
        if not checked.faults:
            return
        first = checked.faults[0]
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
