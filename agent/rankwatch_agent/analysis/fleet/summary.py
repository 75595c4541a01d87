"""What the fleet needs to know of one run. `prune` keeps this when it deletes the rest."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from rankwatch.schema.agent import HALTED
from rankwatch.schema.findings import Finding
from rankwatch.schema.history import Restored
from rankwatch.schema.records import Event, RankInfo
from rankwatch_agent.analysis.history import History, TrainingKey
from rankwatch_agent.analysis.status import Status, StatusReader
from rankwatch_agent.forward.blame import Weight, signature, weight
from rankwatch_agent.store.run_folder import Run

FORMAT_VERSION = 1
# A pod's host name, or one with a domain, means nothing to the scheduler.
_NODE_NAMES = ("k8s.node.name", "slurm.node.name")

# spoilt: it ran to its end with weights that cannot be trusted.
# lost: its agents stopped, and did not see how it ended.
State = Literal["running", "finished", "spoilt", "halted", "failed", "lost"]
# (attempt, rank) -> who it was.
_Ranks = dict[tuple[int, int | None], RankInfo]


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    host: str
    device: str = ""
    # A finding's kind, or "preflight".
    kind: str
    weight: Weight
    # Empty for a preflight.
    run: str = ""
    time_ns: int
    message: str


class RunSummary(msgspec.Struct, kw_only=True):
    format: int
    name: str
    # None once it has been pruned.
    path: str | None
    state: State
    started_ns: int
    attempts: int
    ranks: int
    hosts: list[str]
    wall_seconds: float | None
    # The share of that time in productive steps.
    goodput: float | None
    criticals: int
    warnings: int
    evidence: list[Evidence]


def summarise(folder: Path) -> RunSummary:
    run = Run(folder)
    status = StatusReader(run).read()
    ranks = {
        (source.attempt, source.rank): info
        for source, info in run.records(RankInfo)
        if isinstance(info, RankInfo)
    }
    severities = Counter(finding.severity for finding in status.findings)
    return RunSummary(
        format=FORMAT_VERSION,
        name=run.name,
        path=str(folder),
        state=_state(run, status),
        started_ns=min((info.process_start_ns for info in ranks.values()), default=0),
        attempts=len({attempt for attempt, _ in ranks}),
        ranks=len(status.ranks),
        hosts=sorted(set(map(_node, ranks.values()))),
        wall_seconds=status.goodput.wall_s if status.goodput else None,
        goodput=status.goodput.fraction if status.goodput else None,
        criticals=severities["critical"],
        warnings=severities["warning"],
        evidence=list(_evidence(run.name, [_placed(finding, ranks) for finding in status.findings])),
    )


def _state(run: Run, status: Status) -> State:
    """That of the last attempt."""
    states = {rank.state for rank in status.ranks}
    if status.live and (not states or states - {"exited", "failed"}):
        return "running"
    has_alarm = any(finding.severity != "info" for finding in status.findings)
    if has_alarm and _was_halted(run, status.attempt):
        return "halted"
    if states != {"exited"}:
        return "failed" if "failed" in states else "lost"
    return "spoilt" if has_alarm and _ends_spoilt(run, status) else "finished"


def _was_halted(run: Run, attempt: int) -> bool:
    return any(
        source.attempt == attempt and isinstance(event, Event) and event.name == HALTED
        for source, event in run.records(Event)
    )


def _ends_spoilt(run: Run, status: Status) -> bool:
    # Other runs are not followed: each link of a chain of resumed runs would read all before it again.
    restores = [
        (source, record)
        for source, record in run.records(Restored)
        if isinstance(record, Restored) and record.saved.save.run == source.run
    ]
    history, last = History(run, records=restores), TrainingKey(status.attempt, status.training)
    return last in history.spoilt or history.standing(last, 0, time.time_ns()).word == "spoilt"


def _node(info: RankInfo) -> str:
    return str(next(filter(None, map(info.resource.get, _NODE_NAMES)), info.host))


def _placed(finding: Finding, ranks: _Ranks) -> Finding:
    """With the scheduler's names for its hosts. Findings of the first release name only ranks."""
    suspects = [ranks.get((finding.attempt, rank)) for rank in finding.ranks]
    suspects = suspects or [ranks.get((finding.attempt, None))]
    known = [info for info in suspects if info]
    hosts = sorted(set(map(_node, known))) if len(known) == len(suspects) else finding.hosts
    devices = [str(finding.evidence["gpu"])] if "gpu" in finding.evidence else finding.devices
    return replace(finding, hosts=hosts, devices=devices or [info.device for info in known])


def _evidence(run: str, findings: list[Finding]) -> Iterator[Evidence]:
    weighed = [(finding, found) for finding in findings if (found := weight(finding))]
    suspects = defaultdict(set)
    for finding, _ in weighed:
        suspects[signature(finding)].add((*finding.hosts, *finding.ranks))
    written_by_job = {
        name
        for finding in findings
        if finding.kind == "outside_write"
        for name in finding.evidence.get("tensors", ())
    }
    for finding, found in weighed:
        is_shared = signature(finding) and len(suspects[signature(finding)]) > 1
        if not is_shared and not (finding.kind == "replica_divergence" and finding.tensor in written_by_job):
            yield Evidence(
                host=finding.hosts[0],
                device=finding.devices[0] if len(finding.devices) == 1 else "",
                kind=finding.kind,
                weight=found,
                run=run,
                time_ns=finding.time_ns,
                message=finding.message,
            )
