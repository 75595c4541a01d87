"""One pass over a run's steps for all that the report makes of them: a week's run has millions."""

from collections import defaultdict
from collections.abc import Iterator

from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.vitals import Capacity, FlopEstimate
from rankwatch_agent.analysis.goodput import Ledger
from rankwatch_agent.analysis.history import History, Timeline, TrainingKey
from rankwatch_agent.analysis.report.curves import Curves, RankWork
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.run_folder import Run


class Reading:
    def __init__(self, run: Run) -> None:
        self.ledger = Ledger()
        self.curves: dict[TrainingKey, Curves] = defaultdict(Curves)
        # As of the latest attempt that had each.
        self.ranks: dict[int | None, RankInfo] = {}
        # Where steps are stored: the lowest and the highest of a row, its store and its id.
        self._rows: dict[TrainingKey, list[tuple[int, int, StoreReader, int]]] = defaultdict(list)
        self.history = History(run, records=self._read(run))

    def step(self, key: TrainingKey, number: int) -> dict[int | None, StepRecord]:
        """By rank."""
        return {
            batch.source.rank: record
            for lowest, highest, store, row_id in self._rows.get(key, ())
            if lowest <= number <= highest
            for _, batch in store.batches((StepRecord,), row_id - 1, row_id)
            for record in batch.records
            if isinstance(record, StepRecord) and record.step == number
        }

    def _read(self, run: Run) -> Iterator[tuple[Source, Record]]:
        wants: list[type[Record]] = [*Ledger.wants, *Timeline.wants, StepFlops, Capacity]
        estimates: dict[Source, FlopEstimate] = defaultdict(FlopEstimate)
        peaks: dict[int | None, float | None] = {}
        for store in run.stores():
            for row_id, batch in store.batches(wants, 0, store.last_batch_id()):
                source, steps, flops = batch.source, [], []
                estimate = estimates[source]
                key = TrainingKey(source.attempt, source.training)
                for record in batch.records:
                    self.ledger.add(source, record)
                    if isinstance(record, StepRecord):
                        steps.append(record)
                        flops.append(estimate.of(record))
                    elif isinstance(record, StepFlops):
                        estimate.add(record)
                    elif isinstance(record, Capacity):
                        peaks[source.rank] = record.peak_flops
                    elif isinstance(record, RankInfo):
                        self.ranks[source.rank] = record
                    yield source, record
                if steps:
                    self.curves[key].add(
                        steps, flops, RankWork.of(self.ranks.get(source.rank), peaks.get(source.rank))
                    )
                    numbers = [record.step for record in steps]
                    self._rows[key].append((min(numbers), max(numbers), store, row_id))
