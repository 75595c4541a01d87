"""Two processes that train under one rank number."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job


@dataclass
class _Claim:
    first: RankInfo
    second: RankInfo
    last_end_ns: int
    # Steps still to be seen starting before the one before them ended.
    overlaps_wanted: int


class DuplicateRanks(Detector):
    """A second process under a rank's number is a restart, unless their steps overlap in time."""

    wants = (RankInfo, StepRecord)
    spans_trainings = True
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._holders: dict[int, RankInfo] = {}
        self._claims: dict[int, _Claim] = {}
        self._reported = False

    def observe(self, source: Source, record: Any) -> Iterable[Finding]:
        rank = source.rank
        if rank is None or self._reported:
            return ()
        if isinstance(record, RankInfo):
            holder, self._holders[rank] = self._holders.get(rank, record), record
            if holder.instance_id != record.instance_id:
                last = self.job.latest.get(rank)
                # A restart on a host whose clock is behind overlaps once.
                wanted = 1 if holder.host == record.host else 2
                self._claims[rank] = _Claim(holder, record, last.end_ns if last else 0, wanted)
        elif claim := self._claims.get(rank):
            claim.overlaps_wanted -= record.start_ns < claim.last_end_ns
            claim.last_end_ns = record.end_ns
            if not claim.overlaps_wanted:
                self._reported = True
                return [self._finding(rank, claim)]
        return ()

    def _finding(self, rank: int, claim: _Claim) -> Finding:
        both = (claim.first, claim.second)
        named = " and ".join(f"pid {each.pid} on {each.host}" for each in both)
        return Finding(
            kind="config_drift",
            severity="warning",
            ranks=sorted(self._claims),
            message=f"two processes train as rank {rank}: {named}. Check the launcher's rank variables; "
            "if they are separate jobs, give each its own RANKWATCH_RUN_ID.",
            evidence={
                "duplicate_rank": rank,
                "processes": [
                    {"host": each.host, "pid": each.pid, "rank_source": each.rank_source} for each in both
                ],
            },
        )
