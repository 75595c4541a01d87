"""A computation that gave two results, though it had always given one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import Comparison, Outcome, Repeats
from rankwatch.schema.records import Source
from rankwatch.tensors.fingerprint import locate
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job

# Checked steps in a row on which results must agree before a difference counts.
AGREEMENTS = 3
# A kernel that adds in another order now and then moves an element by a unit or two in the last place.
_ROUNDING_BITS = 2
# In a larger tensor, such a kernel does not leave all elements but one exactly as they were.
_FEWEST_ELEMENTS = 256
_SECOND_RUN = {"recomputation": "its recomputation", "replay": "a replay"}


@dataclass
class _Calibration:
    agreements: int = 0
    needed: int = AGREEMENTS

    @property
    def is_repeatable(self) -> bool:
        return self.agreements >= self.needed


class RecomputeMismatch(Detector):
    wants = (Repeats,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._calibrations: dict[tuple[int | None, str, str], _Calibration] = defaultdict(_Calibration)
        self._reported_at: dict[int | None, int] = {}

    def observe(self, source: Source, record: Repeats) -> Iterator[Finding]:
        def calibration(key: str) -> _Calibration:
            return self._calibrations[source.rank, record.check, key]

        suspect = next(
            (each for each in _origins(record) if calibration(each.calibration_key).is_repeatable), None
        )
        finding = suspect and self._finding(
            source.rank, record, suspect, calibration(suspect.calibration_key)
        )
        # Both checks can see one fault.
        if finding and self._reported_at.get(source.rank) != record.step:
            self._reported_at[source.rank] = record.step
            yield finding

        differing = {each.calibration_key for each in record.comparisons if each.differing}
        for key in {each.calibration_key for each in record.comparisons}:
            learnt = calibration(key)
            if key not in differing:
                learnt.agreements += 1
            elif not (finding and finding.severity == "critical"):
                # It may be nondeterministic only now and then, so each difference raises the bar.
                learnt.agreements, learnt.needed = 0, min(4 * learnt.needed, 1 << 30)
            else:
                learnt.agreements = 0

    def _finding(
        self, rank: int | None, record: Repeats, comparison: Comparison, calibration: _Calibration
    ) -> Finding:
        assert comparison.differing
        first, second = comparison.differing
        evidence: dict[str, Any] = {
            "check": record.check,
            "result": comparison.what,
            "dtype": comparison.dtype,
            "norms": [first.norm, second.norm],
            "agreed_checks": calibration.agreements,
        }
        how, is_fault = _difference(first, second, comparison, evidence)
        advice = (
            f"Test that device, and resume from a checkpoint saved before step {record.step}."
            if is_fault
            else "Look for state or randomness in the module; if there is none, test that device."
        )
        what = (
            f"{comparison.module}: {comparison.what} differs from {_SECOND_RUN[record.check]} {how}, "
            f"after agreeing at {calibration.agreements} checks. {advice}"
        )
        severity: Severity = "critical" if is_fault else "warning"
        return self.finding(
            "recompute_mismatch", severity, [rank], record.step, what, evidence, comparison.module
        )


def _origins(record: Repeats) -> Iterator[Comparison]:
    """A recomputed module that follows a differing one was given other inputs. A replay never is."""
    follows_difference = False
    for comparison in record.comparisons:
        if comparison.differing and not follows_difference:
            yield comparison
        follows_difference = record.check == "recomputation" and comparison.differing is not None


def _difference(
    first: Outcome, second: Outcome, comparison: Comparison, evidence: dict[str, Any]
) -> tuple[str, bool]:
    """In words, and whether only a fault explains it. Adds to the evidence."""
    if first.count != second.count:
        return "in size", False
    one_is_finite = bool(first.non_finite) != bool(second.non_finite)
    change = locate(first.fingerprint, second.fingerprint, comparison.dtype, first.count)
    if change is None:
        if one_is_finite:
            return "and is finite in only one of them", True
        return "in several elements", False
    # Backward hands a matrix's gradient over in a layout of its own, so that index would mislead.
    where = "one element"
    if comparison.what.startswith("output"):
        evidence["element"], where = change.element, f"element {change.element}"
    if len(change.bits) > 1:
        return f"in {where}", one_is_finite
    evidence["bit"] = change.bits[0]
    is_beyond_rounding = change.bits[0] >= _ROUNDING_BITS and first.count >= _FEWEST_ELEMENTS
    return f"in bit {change.bits[0]} of {where}", is_beyond_rounding or one_is_finite
