"""What an agent reads back when it takes over a store, to give the verdicts that were still open."""

from collections.abc import Iterator

from rankwatch.schema.agent import AttemptJudged
from rankwatch.schema.hardware import RankGpu
from rankwatch.schema.integrity import Limits
from rankwatch.schema.records import Batch, FrameworkInfo, RankInfo
from rankwatch.schema.tensors import TensorNames
from rankwatch_agent.store.tables import FindingRow, Tables

# Some minutes of a node of eight ranks, which is far more than a verdict stays open.
_MAX_BATCHES = 2000
# The sequence of a batch of tables that was written after later steps, and would confuse a detector.
OUT_OF_ORDER = -1
_STANDING = (RankInfo, TensorNames, FrameworkInfo, RankGpu, Limits)


class Replay:
    """What an earlier agent saw to its end is left out: that was another job, under the same name."""

    def __init__(self, store: Tables) -> None:
        self._store = store
        self._last_id = store.last_batch_id()
        self._judged_id = self._judged_ns = 0
        for row_id, batch in store.batches((AttemptJudged,), 0, self._last_id):
            for record in batch.records:
                if isinstance(record, AttemptJudged):
                    self._judged_id, self._judged_ns = row_id, record.time_ns

    def findings(self) -> list[FindingRow]:
        return [row for row in self._store.findings() if row.stored_ns > self._judged_ns]

    def batches(self) -> Iterator[Batch]:
        """The latest in full, and of those before them the records that give the others their meaning."""
        recent = max(self._judged_id, self._last_id - _MAX_BATCHES)
        for _, batch in self._store.batches(_STANDING, self._judged_id, recent):
            yield Batch(batch.source, [record for record in batch.records if isinstance(record, _STANDING)])
        for _, batch in self._store.batches((), recent, self._last_id):
            if batch.sequence != OUT_OF_ORDER:
                yield batch
