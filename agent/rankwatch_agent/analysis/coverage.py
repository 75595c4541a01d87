"""What a run's ranks checked and what they left out, gathered over all ranks and attempts."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from rankwatch.schema.agent import AgentGaps
from rankwatch.schema.records import STEPS_SEEN, Coverage, RankExit, RankInfo
from rankwatch_agent.detect.job import in_order
from rankwatch_agent.store.run_folder import Run

_Rank = int | None


@dataclass(frozen=True)
class Check:
    name: str
    # On the rank that ran it least, and on the one that ran it most.
    fewest: int
    most: int
    # The most that one rank covered at one time; 0 where the check is not of tensors.
    tensors: int
    ranks: list[_Rank]


@dataclass(frozen=True)
class Gap:
    what: str
    why: str
    # Empty when it is about the whole run.
    ranks: list[_Rank]


@dataclass(frozen=True)
class RunCoverage:
    ranks: list[_Rank]
    attempts: int
    steps: int
    checks: list[Check]
    gaps: list[Gap]


def run_coverage(run: Run) -> RunCoverage:
    latest: dict[tuple[int, _Rank], Coverage] = {}
    world_sizes: dict[tuple[int, _Rank], int] = {}
    exited = set()
    for source, record in run.records(RankInfo, Coverage, RankExit):
        key = (source.attempt, source.rank)
        if isinstance(record, RankInfo):
            world_sizes[key] = record.world_size or 1
        elif isinstance(record, Coverage):
            latest[key] = record
        else:
            exited.add(key)

    counts: dict[str, Counter[_Rank]] = defaultdict(Counter)
    tensors: Counter[str] = Counter()
    gaps: dict[tuple[str, str], set[_Rank]] = defaultdict(set)
    for (_, rank), coverage in latest.items():
        tensors |= Counter(coverage.tensors)
        for check, count in coverage.checked.items():
            counts[check][rank] += count
        for what, why in coverage.skipped.items():
            gaps[what, why].add(rank)
        for part, error in coverage.disabled.items():
            gaps[part, f"switched off after an error ({error})"].add(rank)
        if coverage.dropped_records:
            gaps["some records", "they could not be delivered to the agent in time"].add(rank)

    ranks = {rank for _, rank in world_sizes}
    if None not in ranks and (silent := set(range(max(world_sizes.values(), default=0))) - ranks):
        gaps["everything", "nothing from there is in this run folder"] = {*silent}
    if not run.live and (cut_short := {rank for _, rank in world_sizes.keys() - exited}):
        gaps["the last steps", "the process did not exit in order"] = cut_short
    for _, record in run.records(AgentGaps):
        if isinstance(record, AgentGaps):
            gaps.update({gap: set() for gap in record.gaps.items()})
    for what, count in run.dropped().items():
        gaps[f"{count:,} {what}", "no longer in the run folder"] = set()

    steps = max(counts.pop(STEPS_SEEN, Counter()).values(), default=0)
    return RunCoverage(
        ranks=in_order(ranks),
        attempts=len({attempt for attempt, _ in world_sizes}),
        steps=steps,
        checks=[
            Check(name, min(by.values()), max(by.values()), tensors[name], in_order(by))
            for name, by in counts.items()
        ],
        gaps=[Gap(what, why, in_order(on)) for (what, why), on in gaps.items()],
    )
