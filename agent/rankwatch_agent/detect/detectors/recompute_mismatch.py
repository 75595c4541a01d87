"""A device that gave two results for one computation. Each rank gets one finding, whose evidence grows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import Comparison, Repeats, Replays
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.differences import discrepancy
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.replay_ledger import AGREEMENTS, Rank, ReplayLedger, Verdict

_KIND = "recompute_mismatch"
_SECOND_RUN = {"recomputation": "its recomputation", "replay": "a replay"}
_MAX_LISTED = 20


@dataclass
class _Calibration:
    """Of a module: checked steps in a row on which its results agreed."""

    agreements: int = 0
    needed: int = AGREEMENTS

    @property
    def is_repeatable(self) -> bool:
        return self.agreements >= self.needed


class _Case(NamedTuple):
    """What one of the two checks has against a rank."""

    severity: Severity
    step: int
    module: str | None
    what: str
    evidence: dict[str, Any]
    differences: list[dict[str, Any]]
    differed: int
    first_step_in_doubt: int


class RecomputeMismatch(Detector):
    wants = (Repeats, Replays, StepRecord)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._calibrations: dict[tuple[Rank, str, str], _Calibration] = defaultdict(_Calibration)
        self._ledger = ReplayLedger()
        self._began: dict[Rank, int] = {}
        self._devices: dict[Rank, str] = {}
        self._by_module: dict[Rank, _Case] = {}
        self._by_operator: dict[Rank, _Case] = {}
        self._issued: dict[Rank, Finding] = {}
        self._is_stale = False

    def observe(self, source: Source, record: Repeats | Replays | StepRecord) -> tuple[()]:
        self._began.setdefault(source.rank, record.step)
        if isinstance(record, Replays):
            self._ledger.add(source.rank, record)
            self._devices[source.rank] = record.device
            self._is_stale = True
        elif isinstance(record, Repeats):
            self._observe_modules(source.rank, record)
            self._is_stale = True
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        if self._is_stale:
            self._is_stale = False
            yield from self._issue(growth=2)

    def finish(self) -> Iterator[Finding]:
        return self._issue(growth=1)

    def _issue(self, growth: int) -> Iterator[Finding]:
        """Those that are new or graver, or whose count of differences has grown by this factor."""
        for rank in self._ledger.ranks_with_differences:
            if verdict := self._ledger.verdict(rank, self._began[rank]):
                case, earlier = _operator_case(verdict, self._devices[rank]), self._by_operator.get(rank)
                if earlier is None or case.severity == "critical" or earlier.severity == "warning":
                    self._by_operator[rank] = case
        for rank in dict.fromkeys([*self._by_module, *self._by_operator]):
            finding, issued = self._finding(rank), self._issued.get(rank)
            if (
                issued is None
                or finding.severity != issued.severity
                or (
                    finding.evidence["differed"] >= growth * issued.evidence["differed"] and finding != issued
                )
            ):
                self._issued[rank] = finding
                yield finding

    def _finding(self, rank: Rank) -> Finding:
        cases = [each[rank] for each in (self._by_module, self._by_operator) if rank in each]
        lead = min(cases, key=lambda case: (case.severity != "critical", case.step))
        # A module that may only be random does not move the step from which a proven fault spoils saves.
        in_doubt = min(case.first_step_in_doubt for case in cases if case.severity == lead.severity)
        differences = sorted((each for case in cases for each in case.differences), key=lambda d: d["step"])
        evidence = {
            **lead.evidence,
            "differed": sum(case.differed for case in cases),
            "first_step_in_doubt": in_doubt,
            "differences": differences[:_MAX_LISTED],
        }
        if rank in self._by_operator:
            evidence["replayed"] = self._by_operator[rank].evidence["replayed"]
        if lead.severity == "critical":
            advice = f"Test that device, and resume from a checkpoint saved before step {in_doubt}."
        elif "operator" in lead.evidence:
            advice = (
                f"Results are in doubt from step {in_doubt}. Further replays will confirm it if it recurs."
            )
        else:
            advice = "Look for state or randomness in the module; if there is none, test that device."
        what = f"{lead.what}. {advice}"
        finding = self.finding(_KIND, lead.severity, [rank], lead.step, what, evidence, lead.module)
        finding.id = f"{_KIND} of rank {rank}"
        return finding

    def _observe_modules(self, rank: Rank, record: Repeats) -> None:
        def calibration(key: str) -> _Calibration:
            return self._calibrations[rank, record.check, key]

        suspect = next(
            (each for each in _origins(record) if calibration(each.calibration_key).is_repeatable), None
        )
        case = suspect and _module_case(record, suspect, calibration(suspect.calibration_key))
        if case:
            self._by_module[rank] = _joined(self._by_module.get(rank), case)

        differing = {each.calibration_key for each in record.comparisons if each.differing}
        for key in {each.calibration_key for each in record.comparisons}:
            learnt = calibration(key)
            if key not in differing:
                learnt.agreements += 1
            elif not (case and case.severity == "critical"):
                # It may be nondeterministic only now and then, so each difference raises the bar.
                learnt.agreements, learnt.needed = 0, min(4 * learnt.needed, 1 << 30)
            else:
                learnt.agreements = 0


def _origins(record: Repeats) -> Iterator[Comparison]:
    """A recomputed module that follows a differing one was given other inputs. A replay never is."""
    follows_difference = False
    for comparison in record.comparisons:
        if comparison.differing and not follows_difference:
            yield comparison
        follows_difference = record.check == "recomputation" and comparison.differing is not None


def _module_case(record: Repeats, comparison: Comparison, calibration: _Calibration) -> _Case:
    assert comparison.differing
    # Backward hands a matrix's gradient over in a layout of its own, so that index would mislead.
    how = discrepancy(*comparison.differing, comparison.dtype, comparison.what.startswith("output"))
    facts = {"check": record.check, "result": comparison.what, "dtype": comparison.dtype, **how.evidence}
    what = (
        f"{comparison.module}: {comparison.what} differs from {_SECOND_RUN[record.check]} {how.words}, "
        f"after agreeing at {calibration.agreements} checks"
    )
    return _Case(
        "critical" if how.is_fault else "warning",
        record.step,
        comparison.module,
        what,
        {**facts, "agreed_checks": calibration.agreements},
        [{"step": record.step, "module": comparison.module, **facts}],
        1,
        record.step,
    )


def _joined(earlier: _Case | None, later: _Case) -> _Case:
    if earlier is None:
        return later
    lead = later if (earlier.severity, later.severity) == ("warning", "critical") else earlier
    differences = [*earlier.differences, *later.differences][:_MAX_LISTED]
    return lead._replace(differences=differences, differed=earlier.differed + 1)


def _operator_case(verdict: Verdict, device: str) -> _Case:
    differences = [
        {
            "step": seen.step,
            "check": "replay",
            "operator": seen.operator,
            "shapes": [list(shape) for shape in seen.shapes],
            "dtype": seen.dtype,
            "phase": "backward" if seen.difference.in_backward else "forward",
            "module": seen.difference.module or None,
            "block": seen.difference.is_block,
            **seen.how.evidence,
        }
        for seen in verdict.accusing[:_MAX_LISTED]
    ]
    first, facts = verdict.accusing[0], differences[0]
    module = first.difference.module or None
    operator = f"a block of {first.operator}" if first.difference.is_block else first.operator
    place = f"the {facts['phase']} of {module}" if module else facts["phase"]
    shapes = " by ".join("x".join(map(str, shape)) for shape in first.shapes)
    what = (
        f"{verdict.differed:,} of {verdict.replayed:,} products differed when run twice on {device}. "
        f"The first was {operator} ({first.dtype}, {shapes}) "
        f"in {place}: it differs {first.how.words}"
    )
    evidence = {name: value for name, value in facts.items() if name != "step"}
    evidence |= {"result": first.operator, "device": device, "replayed": verdict.replayed}
    evidence["agreed_checks"] = verdict.replayed - verdict.differed
    severity: Severity = "critical" if verdict.is_confirmed else "warning"
    return _Case(
        severity,
        first.step,
        module,
        what,
        evidence,
        differences,
        verdict.differed,
        verdict.first_step_in_doubt,
    )
