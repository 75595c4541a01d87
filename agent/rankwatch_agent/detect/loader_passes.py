"""Gathers the batches of each pass of a loader, for the rules about data."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.schema.loop import Backward, Fetched, LoopEvents
from rankwatch.schema.records import Source
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.recent import Recent

_MOST_PASSES, _MOST_BATCHES = 8, 512
# Smaller tensors are equal by chance.
_FEWEST_ELEMENTS = 8


@dataclass
class LoaderPass:
    batches: list[Fetched] = field(default_factory=list)
    # The backward passes that the rank had made at its first batch.
    began_after: int = 0


class LoaderPasses:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._passes: dict[int | None, Recent[int, LoaderPass]] = defaultdict(lambda: Recent(_MOST_PASSES))
        self._backwards: dict[int | None, int] = defaultdict(int)

    def of(self, source: Source, record: LoopEvents) -> Iterator[list[Fetched]]:
        """The batches so far of each pass that has grown, if it feeds training and not an evaluation."""
        rank, grown = source.rank, {}
        for event in record.events if is_first_replica(self._job, rank) else ():
            if isinstance(event, Backward):
                self._backwards[rank] += 1
            elif isinstance(event, Fetched):
                if event.loader_pass not in self._passes[rank]:
                    self._passes[rank][event.loader_pass] = LoaderPass(began_after=self._backwards[rank])
                own = self._passes[rank][event.loader_pass]
                if len(own.batches) < _MOST_BATCHES:
                    own.batches.append(event)
                    if own.began_after < self._backwards[rank]:
                        grown[event.loader_pass] = own.batches
        return iter(grown.values())


def telling(batch: Fetched) -> dict[int, int]:
    """By their place in the batch, the digests of the tensors that are large enough to tell it by."""
    sizes = ((place, digest, math.prod(shape)) for place, (digest, shape) in enumerate(batch.tensors))
    return {place: digest for place, digest, size in sizes if size >= _FEWEST_ELEMENTS}
