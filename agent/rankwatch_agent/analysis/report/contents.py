"""Gathers what the report shows from a stored run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import RankInfo
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.coverage import RunCoverage, run_coverage
from rankwatch_agent.analysis.goodput import Goodput, Ledger
from rankwatch_agent.analysis.report.curves import Curves
from rankwatch_agent.analysis.report.heat_map import MAX_RANKS, heat_maps
from rankwatch_agent.analysis.report.timelines import timelines
from rankwatch_agent.analysis.report.topology import Topology, topology
from rankwatch_agent.analysis.saves import Save, list_saves
from rankwatch_agent.analysis.snapshot import run_environment
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run

_MAX_FINDINGS = 100
_MAX_FINDING_TIMELINES = 8
_ORDER = {"critical": 0, "warning": 1, "info": 2}


@dataclass(frozen=True)
class Contents:
    name: str
    live: bool
    all_findings: list[Finding]
    # The gravest first, and no more than a person would read.
    findings: list[Finding]
    coverage: RunCoverage
    topology: Topology
    goodput: Goodput | None
    saves: list[Save]
    environment: dict[str, dict[str, Any]]
    # What the page's script draws.
    charts: dict[str, Any]


def gather(run: Run, wanted_ranks: Sequence[int] = ()) -> Contents:
    """`wanted_ranks` come first in the heat map."""
    curves, ledger = Curves(), Ledger()
    ranks: dict[int | None, RankInfo] = {}
    for source, record in run.records(*Ledger.wants):
        ledger.add(source, record)
        if isinstance(record, StepRecord):
            curves.add(source, record)
        elif isinstance(record, RankInfo):
            ranks[source.rank] = record
    if missing := [rank for rank in wanted_ranks if rank not in ranks]:
        raise CommandError(f"--rank: {run.path} has no rank {missing[0]}")

    all_findings = run.findings()
    findings = sorted(all_findings, key=lambda finding: _ORDER[finding.severity])[:_MAX_FINDINGS]
    alarms = [finding for finding in findings if finding.severity != "info"]
    marked = [finding for finding in alarms if finding.step is not None]
    suspects = list(dict.fromkeys(rank for finding in alarms for rank in finding.ranks if rank in ranks))
    coverage = run_coverage(run)
    charts = {
        "curves": curves.charts({finding.step for finding in marked if finding.step is not None}),
        "marks": [{"step": each.step, "kind": each.kind, "severity": each.severity} for each in marked],
        "heatMaps": heat_maps(run, _heat_map_ranks(ranks, wanted_ranks, suspects), curves.step_range),
        "timelines": timelines(run, _timeline_steps(curves, marked, coverage.attempts), set(suspects)),
    }
    return Contents(
        name=run.name,
        live=run.live,
        all_findings=all_findings,
        findings=findings,
        coverage=coverage,
        topology=topology(ranks, all_findings),
        goodput=ledger.result(),
        saves=list_saves(run),
        environment=run_environment(run),
        charts=charts,
    )


def _heat_map_ranks(
    ranks: dict[int | None, RankInfo], wanted: Sequence[int], suspects: list[int]
) -> list[int | None]:
    """After the suspects, one rank of each pipeline stage, since those hold other tensors."""
    in_order = sorted(ranks, key=lambda rank: rank or 0)
    stages = {ranks[rank].mesh.get("pipeline"): rank for rank in reversed(in_order)}
    candidates = itertools.chain(wanted, suspects[: MAX_RANKS // 2], reversed(stages.values()), in_order)
    return list(dict.fromkeys(candidates))[:MAX_RANKS]


def _timeline_steps(curves: Curves, marked: list[Finding], attempts: int) -> dict[tuple[int, int], str]:
    reasons = [((each.attempt, each.step or 0), each.kind) for each in marked[:_MAX_FINDING_TIMELINES]]
    if by_duration := curves.by_duration():
        reasons += [(by_duration[len(by_duration) // 2], "a typical one"), (by_duration[-1], "the slowest")]
    labels: dict[tuple[int, int], str] = {}
    for (attempt, step), reason in reasons:
        of_attempt = f" of attempt {attempt}" if attempts > 1 else ""
        labels.setdefault((attempt, step), f"Step {step}{of_attempt}: {reason}")
    return labels
