"""A sampler that shuffles gives another order in each epoch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Fetched, LoopEvents
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.loader_passes import LoaderPasses, telling
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule, Trials, at

_FIRST_BATCHES = 3
# A trial run, as for finding a learning rate, accounts for two.
_PASSES_FOR_A_WARNING = 3


class SameOrder(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._passes = LoaderPasses(job)
        self._trials = Trials()
        self._rule = Rule(self, "repeated_data", "same_order")
        # By rank: what the latest passes began with, and the passes in a row that began so.
        self._runs: dict[int | None, dict[Hashable, int]] = defaultdict(dict)
        self._judged: Recent[tuple[int | None, int], bool] = Recent(1024)

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        if self._trials.begins(source, record):
            self._runs.pop(source.rank, None)
        for batches in self._passes.of(source, record):
            first = batches[0]
            is_start = [batch.position for batch in batches[:_FIRST_BATCHES]] == [1, 2, 3]
            if not (first.shuffles and is_start) or (source.rank, first.loader_pass) in self._judged:
                continue
            self._judged[source.rank, first.loader_pass] = True
            earlier = self._runs[source.rank]
            runs = self._runs[source.rank] = {mark: earlier.get(mark, 0) + 1 for mark in _marks(batches)}
            if (passes := max(runs.values(), default=0)) > 1:
                yield from self._rule.broken(
                    [source.rank],
                    record.step,
                    f"the loader{at(record, Fetched)} shuffles, but {passes} epochs had the same order",
                    "Seed its generator once, and not before each epoch"
                    if first.order is None
                    else "Call sampler.set_epoch(epoch) before each epoch",
                    "warning" if passes >= _PASSES_FOR_A_WARNING else "info",
                    epochs=passes,
                )


def _marks(batches: list[Fetched]) -> Iterator[Hashable]:
    if batches[0].order is not None:
        yield batches[0].order
    first = [telling(batch) for batch in batches[:_FIRST_BATCHES]]
    # Augmentation changes images, and leaves their labels.
    for place in first[0]:
        if len(set(digests := tuple(each.get(place) for each in first))) == _FIRST_BATCHES:
            yield digests
