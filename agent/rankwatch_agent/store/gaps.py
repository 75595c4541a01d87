"""Where a stored record stops vouching for its run. Planned thinning is no gap."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rankwatch.schema.agent import RecordGap
from rankwatch.schema.records import Coverage, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.cap import FINDINGS, OTHER
from rankwatch_agent.store.presence import ended_early
from rankwatch_agent.store.tables import Tables

LOST_BY_RANK = "a rank could not deliver some of its records"
UNWRITABLE = "the run folder could not be written"
DELETED = "the run folder was deleted while the job ran"
OVER_CAP = "the size cap removed findings or saves"
NO_LAST_VERDICT = "an agent ended before it had stored its last verdict"

# A minute or two of a node of eight ranks, in which each that is alive reports a step and its coverage.
_LAST_BATCHES = 1000


class Gap(NamedTuple):
    """From `since_ns` on, the lack of a finding in this attempt proves nothing. 0 is its start."""

    attempt: int
    since_ns: int
    why: str


def gaps_of(path: Path, store: Tables | None) -> Iterator[Gap]:
    """Those of one agent. `store` is None where it never got one."""
    number = path.stem.rpartition(".")[2]
    attempt = int(number) if number.isdecimal() else 0
    noted = [record for _, record in _records(store, RecordGap) if isinstance(record, RecordGap)]
    yield from (Gap(attempt, gap.since_ns, gap.why) for gap in noted)
    # The first release only counted such records.
    if not any(gap.why == LOST_BY_RANK for gap in noted) and any(
        isinstance(record, Coverage) and record.dropped_records
        for _, record in _records(store, Coverage, _LAST_BATCHES)
    ):
        yield Gap(attempt, 0, LOST_BY_RANK)
    if store and any(store.dropped().get(what) for what in (OTHER, FINDINGS)):
        yield Gap(attempt, 0, OVER_CAP)
    if ended_early(path):
        yield Gap(attempt, _last_common_step_ns(store), NO_LAST_VERDICT)


def _last_common_step_ns(store: Tables | None) -> int:
    """The end of the last step that all ranks have stored. A verdict waits for the slowest."""
    ends = {
        source.rank: record.end_ns
        for source, record in _records(store, StepRecord, _LAST_BATCHES)
        if isinstance(record, StepRecord)
    }
    return min(ends.values(), default=0)


def _records(
    store: Tables | None, kind: type[Record], newest: int = 2**62
) -> Iterator[tuple[Source, Record]]:
    if store:
        last = store.last_batch_id((kind,))
        for _, batch in store.batches((kind,), max(last - newest, 0), last):
            yield from ((batch.source, record) for record in batch.records)
