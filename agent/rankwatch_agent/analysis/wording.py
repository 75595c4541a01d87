"""A run's verdict and coverage in words, the same in the terminal and in the report."""

from collections import Counter, defaultdict
from typing import Literal

from rankwatch.schema.findings import Finding
from rankwatch_agent.analysis.coverage import RunCoverage
from rankwatch_agent.detect.wording import abridged, format_ranks

_NAMES_PER_GAP = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def extent(coverage: RunCoverage) -> str:
    facts = [counted(len(coverage.ranks), "rank"), counted(coverage.steps, "step")]
    return ", ".join([*facts, counted(coverage.attempts, "attempt")] if coverage.attempts > 1 else facts)


def verdict(
    findings: list[Finding], coverage: RunCoverage
) -> tuple[Literal["critical", "warning", "clean"], str]:
    counts = Counter(finding.severity for finding in findings)
    alarms = [counted(counts["critical"], "critical finding")] if counts["critical"] else []
    alarms += [counted(counts["warning"], "warning")] if counts["warning"] else []
    if alarms:
        return "critical" if counts["critical"] else "warning", f"{' and '.join(alarms)}."
    if not coverage.steps:
        return "warning", "No step was seen, so the training itself was not checked."
    return "clean", "Nothing wrong in what was checked."


def symptoms(finding: Finding) -> str:
    """Each kind once, at its first step."""
    first_steps: dict[str, int | None] = {}
    for symptom in finding.evidence.get("symptoms", ()):
        first_steps.setdefault(symptom["kind"], symptom.get("step"))
    return ", ".join(kind if step is None else f"{kind} at step {step}" for kind, step in first_steps.items())


def check_rows(coverage: RunCoverage) -> list[tuple[str, str]]:
    rows = []
    for check in coverage.checks:
        fewest = "" if check.fewest == check.most else f"{check.fewest:,} to "
        where = "" if check.ranks == coverage.ranks else f" on {format_ranks(check.ranks, as_ranges=True)}"
        tensors = f", {counted(check.tensors, 'tensor')}" if check.tensors else ""
        rows.append((check.name, f"{fewest}{counted(check.most, 'time')}{where}{tensors}"))
    return rows


def gap_rows(coverage: RunCoverage) -> list[tuple[str, str]]:
    """One row for each reason: a whole model's tensors can be left out for the same one."""
    left_out = defaultdict(list)
    for gap in coverage.gaps:
        everywhere = not gap.ranks or gap.ranks == coverage.ranks
        where = "" if everywhere else f" on {format_ranks(gap.ranks, as_ranges=True)}"
        left_out[where, gap.why].append(gap.what)
    return [(abridged(names, _NAMES_PER_GAP) + where, why) for (where, why), names in left_out.items()]
