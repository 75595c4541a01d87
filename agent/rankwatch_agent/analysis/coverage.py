"""What a run's ranks checked and what they left out, gathered over all ranks and attempts."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rankwatch.schema.agent import AgentGaps
from rankwatch.schema.checkpoints import SaveEnded
from rankwatch.schema.records import NOT_BY_STEP, STEPS_SEEN, Coverage, RankExit, RankInfo
from rankwatch_agent.analysis.history import Timeline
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
    # Of a rank's steps, on the rank where that is least; None where it does not go by steps.
    share: float | None = None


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
    # Why the record itself is incomplete. It says nothing of what came after.
    breaks: list[str] = field(default_factory=list)


def run_coverage(run: Run, timeline: Timeline | None = None) -> RunCoverage:
    """A caller that has the run's timeline saves a pass over its steps."""
    latest: dict[tuple[int, _Rank], Coverage] = {}
    world_sizes: dict[tuple[int, _Rank], int] = {}
    exited = set()
    saves: Counter[_Rank] = Counter()
    for source, record in run.records(RankInfo, Coverage, RankExit, SaveEnded):
        key = (source.attempt, source.rank)
        if isinstance(record, RankInfo):
            world_sizes[key] = record.world_size or 1
        elif isinstance(record, Coverage):
            latest[key] = record
        elif isinstance(record, SaveEnded):
            saves[source.rank] += 1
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

    # A rank sends its totals only now and then, so those of one that was killed lag behind.
    counted_steps = counts.pop(STEPS_SEEN, Counter())
    steps = counted_steps + _uncounted_steps(run, world_sizes.keys() - exited, latest, timeline)
    if saves:
        counts["checkpoint saves"] |= saves

    def share(name: str) -> float | None:
        shares = [count / counted_steps[rank] for rank, count in counts[name].items() if counted_steps[rank]]
        return min(*shares, 1.0) if shares and name not in NOT_BY_STEP else None

    return RunCoverage(
        ranks=in_order(ranks),
        attempts=len({attempt for attempt, _ in world_sizes}),
        steps=max(steps.values(), default=0),
        checks=[
            Check(name, min(by.values()), max(by.values()), tensors[name], in_order(by), share(name))
            for name, by in counts.items()
        ],
        gaps=[Gap(what, why, in_order(on)) for (what, why), on in gaps.items()],
        breaks=list(dict.fromkeys(gap.why for gap in run.gaps())),
    )


def _uncounted_steps(
    run: Run,
    unfinished: set[tuple[int, _Rank]],
    latest: dict[tuple[int, _Rank], Coverage],
    timeline: Timeline | None,
) -> Counter[_Rank]:
    if timeline is None:
        timeline = Timeline()
        for source, record in run.records(*Timeline.wants) if unfinished else ():
            timeline.add(source, record)
    uncounted: Counter[_Rank] = Counter()
    for attempt, rank in unfinished:
        done = sum(one.steps(rank) for key, one in timeline.trainings.items() if key.attempt == attempt)
        uncounted[rank] += max(done - latest.get((attempt, rank), Coverage()).checked.get(STEPS_SEEN, 0), 0)
    return uncounted
