"""A loader's batches are full, and do not repeat across its workers or within a pass."""

import math
from collections import defaultdict
from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Fetched, LoopEvents
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.loader_passes import LoaderPasses, telling
from rankwatch_agent.detect.rules import Rule, at

_TURNS_OF_WORKERS = 4
_REPEATS = _SHORT_BATCHES = 8


class LoaderBatches(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._passes = LoaderPasses(job)
        self._workers = Rule(self, "repeated_data", "across_workers")
        self._within = Rule(self, "repeated_data", "within_pass")
        self._short = Rule(self, "training_loop", "short_batch")

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        for batches in self._passes.of(source, record):
            loader, last = f"the loader{at(record, Fetched)}", batches[-1]
            if _workers_agree(batches):
                yield from self._workers.broken(
                    [source.rank],
                    record.step,
                    f"the {last.workers} workers of {loader} each give the same tensors",
                    "Split an iterable data set, and seed its own generators, by get_worker_info().id",
                    workers=last.workers,
                )
            elif last.is_once_through and (repeats := _repeats(batches)):
                yield from self._within.broken(
                    [source.rank],
                    record.step,
                    f"{repeats} of {len(batches)} batches in one pass of {loader} repeat an earlier one",
                    "Check that the data set's __getitem__ goes by its index, and holds no copies",
                    # With shuffling, copies are the usual way to lengthen an epoch.
                    "info" if last.shuffles else "warning",
                    repeats=repeats,
                )
            if len(batches) >= _SHORT_BATCHES and all(map(_is_short, batches[-_SHORT_BATCHES:])):
                yield from self._short.broken(
                    [source.rank],
                    record.step,
                    f"{loader} has batch_size={last.batch_size}, and gives tensors of shape "
                    f"{', '.join(str(list(shape)) for _, shape in last.tensors)}",
                    "Unless it packs or filters samples, check that collate_fn keeps them all",
                    "info",
                )


def _workers_agree(batches: list[Fetched]) -> bool:
    """Whether some tensor is the same from all workers in each turn, and new in the next."""
    workers = batches[0].workers
    turns: dict[int, list[dict[int, int]]] = defaultdict(list)
    for batch in batches if workers > 1 else ():
        turns[(batch.position - 1) // workers].append(telling(batch))
    shared = [turn for turn in turns.values() if len(turn) > 1]
    if len(shared) < _TURNS_OF_WORKERS:
        return False
    shapes = [shape for _, shape in batches[0].tensors]
    return any(
        all(len({each.get(place) for each in turn}) == 1 for turn in shared)
        and 2 * len({turn[0].get(place) for turn in shared}) > max(len(shared), _TURNS_OF_WORKERS)
        for place in telling(batches[0])
        # Labels can agree because the samples are sorted, or take turns.
        if len(shapes[place]) > 1 or math.prod(shapes[place]) == max(map(math.prod, shapes))
    )


def _repeats(batches: list[Fetched]) -> int:
    contents = [tuple(digests.values()) for batch in batches if (digests := telling(batch))]
    repeats = len(contents) - len(set(contents))
    # A benchmark has one synthetic batch, and perhaps a short last one.
    return repeats if len(set(contents)) > 2 and repeats >= max(_REPEATS, len(contents) // 4) else 0


def _is_short(batch: Fetched) -> bool:
    shapes = [shape for _, shape in batch.tensors if shape]
    if not (shapes and batch.batch_size) or batch.is_packed:
        return False
    is_time_first = all(shape[1:2] == (batch.batch_size,) for shape in shapes)
    return not is_time_first and all(shape[0] < batch.batch_size for shape in shapes)
