"""One pass over a run's steps for all that the report makes of them: a week's run has millions."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwatch.schema.agent import PackedSteps
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.vitals import Capacity, FlopEstimate
from rankwatch_agent.analysis.goodput import Ledger
from rankwatch_agent.analysis.history import History, Timeline, TrainingKey, needs_every_step
from rankwatch_agent.analysis.report.curves import Curves, RankWork
from rankwatch_agent.store.packed_steps import unpack_steps
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.step_columns import StepColumns

# Past this many packed steps, only rank 0's are made into records, which takes ten times as long as arrays.
_MOST_UNPACKED = 100_000


class Reading:
    def __init__(self, run: Run) -> None:
        self.ledger = Ledger()
        self.curves: dict[TrainingKey, Curves] = defaultdict(Curves)
        # As of the latest attempt that had each.
        self.ranks: dict[int | None, RankInfo] = {}
        # Where steps are stored: the lowest and the highest of a row, its store and its id.
        self._rows: dict[TrainingKey, list[tuple[int, int, StoreReader, int]]] = defaultdict(list)
        self._estimates: dict[Source, FlopEstimate] = defaultdict(FlopEstimate)
        self._peaks: dict[int | None, float | None] = {}
        self.goodput_is_of_one_rank = False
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
        wants: list[type[Record]] = [*Ledger.wants, *Timeline.wants, PackedSteps, StepFlops, Capacity]
        left = math.inf if needs_every_step(run.findings()) else _MOST_UNPACKED
        for store in run.stores():
            for row_id, batch in store.stored_batches(wants, 0, store.last_batch_id()):
                source, records = batch.source, []
                for record in batch.records:
                    if not isinstance(record, PackedSteps):
                        records.append(record)
                    elif (left := left - record.count) >= 0 or not source.rank:
                        records += unpack_steps(record)
                    else:
                        yield from self._add(source, records, store, row_id)
                        records = []
                        self._add_packed(source, StepColumns(record), store, row_id)
                yield from self._add(source, records, store, row_id)

    def _add(
        self, source: Source, records: list[Record], store: StoreReader, row_id: int
    ) -> Iterator[tuple[Source, Record]]:
        estimate, steps, flops = self._estimates[source], [], []
        for record in records:
            yield source, record
            self.ledger.add(source, record)
            if isinstance(record, StepRecord):
                steps.append(record)
                flops.append(estimate.of(record))
            elif isinstance(record, StepFlops):
                estimate.add(record)
            elif isinstance(record, Capacity):
                self._peaks[source.rank] = record.peak_flops
            elif isinstance(record, RankInfo):
                self.ranks[source.rank] = record
        if steps:
            key, numbers = TrainingKey(source.attempt, source.training), [record.step for record in steps]
            self.curves[key].add(steps, flops, self._work(source))
            self._rows[key].append((min(numbers), max(numbers), store, row_id))

    def _add_packed(self, source: Source, columns: StepColumns, store: StoreReader, row_id: int) -> None:
        """For the curves alone."""
        self.goodput_is_of_one_rank = True
        key, numbers = TrainingKey(source.attempt, source.training), columns.values("step")
        sizes = np.nan_to_num(columns.values("input_elements"))
        first = StepRecord(int(numbers[0]), 0, 0, input_elements=int(sizes[0]))
        flops = np.full(columns.count, self._estimates[source].of(first), float)
        if sizes.all():
            flops *= sizes / sizes[0]
        self.curves[key].add_packed(columns, flops, self._work(source))
        self._rows[key].append((int(numbers.min()), int(numbers.max()), store, row_id))

    def _work(self, source: Source) -> RankWork:
        return RankWork.of(self.ranks.get(source.rank), self._peaks.get(source.rank))
