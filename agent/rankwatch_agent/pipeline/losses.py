"""Notices that a rank's records were lost on their way, and since when."""

from collections.abc import Iterator

from rankwatch.schema.agent import RecordGap
from rankwatch.schema.records import Batch, Coverage
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.gaps import LOST_BY_RANK


class Losses:
    """Only a rank's first loss is news."""

    def __init__(self) -> None:
        self._stepped_ns: dict[int | None, int] = {}
        # The end of each rank's last step when it last said that it had dropped nothing.
        self._whole_ns: dict[int | None, int] = {}
        self._reported: set[int | None] = set()

    def observe(self, batch: Batch, follows_a_hole: bool = False) -> Iterator[RecordGap]:
        rank = batch.source.rank
        if follows_a_hole:
            yield from self._report(rank, self._stepped_ns.get(rank, 0))
        for record in batch.records:
            if isinstance(record, StepRecord):
                self._stepped_ns[rank] = record.end_ns
            elif isinstance(record, Coverage) and record.dropped_records:
                yield from self._report(rank, self._whole_ns.get(rank, 0))
            elif isinstance(record, Coverage):
                self._whole_ns[rank] = self._stepped_ns.get(rank, 0)

    def _report(self, rank: int | None, since_ns: int) -> Iterator[RecordGap]:
        if rank not in self._reported:
            self._reported.add(rank)
            yield RecordGap(since_ns=since_ns, why=LOST_BY_RANK)
