"""A job that has a loader goes on through it."""

from collections.abc import Hashable, Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Called, Fetched, LoopEvents
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.loader_passes import telling
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.rules import Rule, at

_STEPS = 12


class FirstBatchOnly(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "repeated_data", "first_batch_only")
        # By rank: all that its latest step was fed, and since which step that has been the same.
        self._fed: dict[int | None, tuple[Hashable, int]] = {}

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        batches = [event for event in record.events if isinstance(event, Fetched)]
        earlier, since = self._fed.pop(source.rank, (None, 0))
        # Accelerate fetches one batch ahead.
        is_start = [each.position for each in batches] in ([1], [1, 2])
        if not (is_start and all(each.is_by_next and telling(each) for each in batches)):
            return
        inputs = frozenset(event.inputs for event in record.events if isinstance(event, Called))
        fed = inputs, frozenset(digest for batch in batches for digest, _ in batch.tensors)
        since = since if fed == earlier and record.follows else record.step
        self._fed[source.rank] = fed, since
        if record.step - since + 1 >= _STEPS and is_first_replica(self.job, source.rank):
            yield from self._rule.broken(
                [source.rank],
                record.step,
                f"the loader{at(record, Fetched)} has begun again on each of {_STEPS} steps, so all train on "
                "its first batch",
                "Call iter(loader) once, before the loop, and not in next(iter(loader))",
            )
