"""Gathers what the report shows from a stored run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankwatch.schema.findings import GRAVITY, Finding
from rankwatch.schema.records import RankInfo
from rankwatch_agent.analysis.coverage import RunCoverage, run_coverage
from rankwatch_agent.analysis.goodput import Goodput
from rankwatch_agent.analysis.report.curves import BUCKETS, is_vital, thinned
from rankwatch_agent.analysis.report.heat_map import MAX_VIEWS, View, fill, heat_maps
from rankwatch_agent.analysis.report.parts import Labels, Part, WayBack, key_of, parts_of, ways_back
from rankwatch_agent.analysis.report.reading import Reading
from rankwatch_agent.analysis.report.timelines import timeline
from rankwatch_agent.analysis.report.topology import Topology, topology
from rankwatch_agent.analysis.saves import Save, saves_of
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.snapshots import run_environment

_MAX_FINDINGS = 100
_MAX_FINDING_TIMELINES = 8
_MAX_PARTS_DRAWN, _MAX_PARTS_MAPPED = 32, 4
_FEWEST_BUCKETS = 20


@dataclass(frozen=True)
class Contents:
    name: str
    live: bool
    all_findings: list[Finding]
    # The gravest first, and no more than a person would read.
    findings: list[Finding]
    labels: Labels
    parts: list[Part]
    ways_back: list[WayBack]
    coverage: RunCoverage
    topology: Topology
    goodput: Goodput | None
    # For the older steps of a long run.
    goodput_is_of_one_rank: bool
    saves: list[Save]
    environment: dict[str, dict[str, Any]]
    # What the page's script draws.
    charts: dict[str, Any]


def gather(run: Run, wanted_ranks: Sequence[int] = ()) -> Contents:
    """`wanted_ranks` come first in the heat map."""
    read = Reading(run)
    if missing := [rank for rank in wanted_ranks if rank not in read.ranks]:
        raise CommandError(f"--rank: {run.path} has no rank {missing[0]}")
    all_findings = run.findings()
    findings = sorted(all_findings, key=lambda finding: -GRAVITY[finding.severity])[:_MAX_FINDINGS]
    labels, saves = Labels(read.history), saves_of(read.history)
    parts = parts_of(read.history, labels, all_findings)
    alarms = [finding for finding in findings if finding.severity != "info"]
    return Contents(
        name=run.name,
        live=run.live,
        all_findings=all_findings,
        findings=findings,
        labels=labels,
        parts=parts,
        ways_back=ways_back(read.history, parts, saves),
        coverage=run_coverage(run, read.history.timeline),
        topology=topology(read.ranks, all_findings),
        goodput=read.ledger.result(),
        goodput_is_of_one_rank=read.goodput_is_of_one_rank,
        saves=saves,
        environment=run_environment(run),
        charts=_charts(run, read, parts, alarms, wanted_ranks),
    )


def _charts(
    run: Run, read: Reading, parts: list[Part], alarms: list[Finding], wanted_ranks: Sequence[int]
) -> dict[str, Any]:
    # Those with the gravest findings, then the latest.
    places = {key_of(finding): at for at, finding in reversed(list(enumerate(alarms)))}
    by_interest = sorted(
        (part for part in reversed(parts) if part.key in read.curves),
        key=lambda part: places.get(part.key, len(alarms)),
    )[:_MAX_PARTS_DRAWN]
    drawn = sorted(by_interest, key=lambda part: part.key)
    index = {part.key: at for at, part in enumerate(drawn)}
    marked = [finding for finding in alarms if finding.step is not None and key_of(finding) in index]
    suspects = list(dict.fromkeys(rank for one in alarms for rank in one.ranks if rank in read.ranks))

    ranks = _heat_map_ranks(read.ranks, wanted_ranks, suspects)
    pairs = itertools.product(ranks, by_interest[:_MAX_PARTS_MAPPED])
    views = [View(part, rank, alarms) for rank, part in itertools.islice(pairs, MAX_VIEWS)]
    fill(run, views)
    steps = sum(part.last_step - part.first_step + 1 for part in drawn)

    def curves(part: Part) -> dict[str, Any]:
        buckets = max(BUCKETS * (part.last_step - part.first_step + 1) // steps, _FEWEST_BUCKETS)
        kept = {one.step for one in marked if key_of(one) == part.key and one.step is not None}
        series = read.curves[part.key].series(buckets, kept)
        for view in [view for view in views if view.part is part][:1]:
            series["appliedNorm"] = thinned(*view.applied_gradient_norms(), buckets, kept)
        facts = {"label": part.label, "line": part.line, "steps": [part.first_step, part.last_step]}
        return {**facts, "series": series, "isThinned": part.last_step - part.first_step >= 2 * buckets}

    charts = list(map(curves, drawn))
    return {
        "parts": charts,
        "hasVitals": any(is_vital(name) for chart in charts for name in chart["series"]),
        "marks": [
            {"part": index[key_of(one)], "step": one.step, "kind": one.kind, "severity": one.severity}
            for one in marked
        ],
        "heatMaps": [
            {"part": index[view.part.key], "rank": view.rank, "scopes": scopes}
            for view, scopes in heat_maps(views)
        ],
        "timelines": _timelines(read, by_interest, marked, set(suspects)),
    }


def _heat_map_ranks(
    ranks: dict[int | None, RankInfo], wanted: Sequence[int], suspects: list[int]
) -> list[int | None]:
    """After the suspects, one rank of each pipeline stage, since those hold other tensors."""
    in_order = sorted(ranks, key=lambda rank: rank or 0)
    stages = {ranks[rank].mesh.get("pipeline"): rank for rank in reversed(in_order)}
    candidates = itertools.chain(wanted, suspects[: MAX_VIEWS // 2], reversed(stages.values()), in_order)
    return list(dict.fromkeys(candidates))[:MAX_VIEWS]


def _timelines(
    read: Reading, parts: list[Part], marked: list[Finding], suspects: set[int]
) -> list[dict[str, Any]]:
    reasons = [(key_of(one), one.step or 0, one.kind) for one in marked[:_MAX_FINDING_TIMELINES]]
    for part in parts[:_MAX_PARTS_MAPPED]:
        typical, slowest = read.curves[part.key].typical_and_slowest()
        reasons += [(part.key, typical, "a typical one"), (part.key, slowest, "the slowest")]
    labels = {part.key: f" of {part.label}" if part.label else "" for part in parts}
    shown = {}
    for key, step, reason in reasons:
        if (key, step) not in shown and (records := read.step(key, step)):
            shown[key, step] = timeline(f"Step {step}{labels[key]}: {reason}", records, suspects)
    return list(shown.values())
