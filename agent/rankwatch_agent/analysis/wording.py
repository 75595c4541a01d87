"""A run's verdict and coverage in words, the same in the terminal and in the report."""

from collections import Counter, defaultdict
from typing import Literal

from rankwatch.schema.findings import Finding
from rankwatch_agent.analysis.coverage import Gap, RunCoverage
from rankwatch_agent.detect.wording import abridged, format_ranks

_NAMES_PER_GAP = 3
# The checks that the line of coverage names, and its words for them.
_MAIN_CHECKS = {
    "weights": "weights",
    "optimizer state": "optimizer state",
    "gradients": "gradients",
    "replica fingerprints": "replica votes",
}
# A gap matters when it hides a whole kind of fault and the user can close it. By the start of its reason or
# of its subject: what to do, or nothing where the reason says so itself.
_REMEDIES = {
    "no model was found": "",
    "switched off after an error": "Please report it, with the output of `rankwatch doctor`.",
    "they could not be delivered": "Give the agent a free core, or raise RANKWATCH_INTERVAL.",
    "nothing from there": "Set RANKWATCH=1 on every rank, and RANKWATCH_DIR to shared storage.",
    "the process did not exit in order": "The job's own log may say what ended it.",
    "hangs and killed ranks": "Let the job start its own agent on each node.",
    "steps replayed from a CUDA graph": "Keep the optimizer outside the graph to have them checked.",
    "Model.train": "",
    "the layer profile": "",
    "a config file": "",
}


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
    if coverage.breaks:
        return "warning", "The record has a gap, so it cannot say that nothing went wrong."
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
        share = "" if check.share is None else f" ({_percent(check.share)} of steps)"
        rows.append((check.name, f"{fewest}{counted(check.most, 'time')}{share}{where}{tensors}"))
    return rows


def coverage_line(coverage: RunCoverage) -> str:
    """Such as "Checked weights and gradients on 100% of steps, replay on 6%; 3 saves."."""
    by_share = defaultdict(list)
    checks = {check.name: check for check in coverage.checks}
    names = {**_MAIN_CHECKS, **{name: "replay" for name in checks if "replay" in name}}
    for name, words in names.items():
        if name in checks and (share := checks[name].share) is not None:
            by_share[_percent(share)].append(words)
    parts = [
        f"{_listed(words)} on {percent}{'' if at else ' of steps'}"
        for at, (percent, words) in enumerate(by_share.items())
    ]
    parts += [counted(checks[name].most, "save") for name in ("checkpoint saves",) if name in checks]
    return f"Checked {'; '.join(parts)}." if parts else ""


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _percent(share: float) -> str:
    """Never rounded up to all, nor down to none."""
    return "under 1%" if share < 0.01 else f"{int(share * 100 + 1e-9)}%"


def gap_rows(coverage: RunCoverage, that_matter: bool = False) -> list[tuple[str, str]]:
    """One row for each reason: a whole model's tensors can be left out for the same one."""
    left_out = defaultdict(list)
    for gap in coverage.gaps:
        remedy = _remedy(gap)
        if remedy is None and that_matter:
            continue
        everywhere = not gap.ranks or gap.ranks == coverage.ranks
        where = "" if everywhere else f" on {format_ranks(gap.ranks, as_ranges=True)}"
        left_out[where, f"{gap.why}. {remedy}" if remedy else gap.why].append(gap.what)
    remedy = "Keep RANKWATCH_DIR on a disk with room, and leave it in place while the job runs."
    return [
        *(("all after a gap in the record", f"{why.rstrip('.')}. {remedy}") for why in coverage.breaks),
        *((abridged(names, _NAMES_PER_GAP) + where, why) for (where, why), names in left_out.items()),
    ]


def _remedy(gap: Gap) -> str | None:
    found = (remedy for start, remedy in _REMEDIES.items() if gap.why.startswith(start) or gap.what == start)
    # The agent's own gaps are rare, and each is a part of the judging that did not run.
    is_agents = not gap.ranks and gap.why != "no longer in the run folder"
    return next(found, "" if is_agents or "monitor" in gap.what else None)
