"""A random stream that the steps draw from does not recur."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.history import Restored
from rankwatch.schema.loop import LoopEvents, StepDigests
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule, Trials

# Going back to a save repeats a stream once, by design.
_TIMES = 3
_REMEMBERED = 1024


class _Use(NamedTuple):
    step: int
    data: int | None


class RandomStream(Detector):
    wants = (StepDigests, Restored, LoopEvents)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "repeated_data", "random_stream")
        self._trials = Trials()
        # By rank: the generators that the model drew from, in the latest two steps that tell.
        self._drawn: dict[int | None, list[set[str]]] = defaultdict(lambda: [set()])
        self._latest: dict[int | None, list[StepDigests]] = defaultdict(list)
        # By rank: a generator and its states over two steps -> the steps that went through them.
        self._uses: dict[int | None, Recent[tuple[str, int], list[_Use]]] = defaultdict(
            lambda: Recent(_REMEMBERED)
        )

    def observe(self, source: Source, record: StepDigests | Restored | LoopEvents) -> Iterator[Finding]:
        if not isinstance(record, StepDigests):
            if isinstance(record, Restored) or self._trials.begins(source, record):
                self._uses.pop(source.rank, None)
            return
        if not is_first_replica(self.job, source.rank):
            return
        if before := record.random_before:
            drawn = {name for name, state in before.items() if record.random_after.get(name, state) != state}
            self._drawn[source.rank] = [self._drawn[source.rank][-1], drawn]
        latest = self._latest[source.rank] = [*self._latest[source.rank][-2:], record]
        if [each.step for each in latest] != list(range(record.step - 2, record.step + 1)):
            return
        # A benchmark repeats its one batch, and may as well repeat its noise.
        if record.data is not None and record.data == latest[1].data:
            return
        for name in record.random_after:
            ends = [each.random_after.get(name) for each in latest]
            in_model = all(name in drawn for drawn in self._drawn[source.rank])
            if not in_model and len(set(ends)) < len(ends):
                continue
            key, uses = (name, hash(tuple(ends))), self._uses[source.rank]
            uses[key] = same = [*uses.get(key, [])[-_TIMES + 1 :], _Use(record.step, record.data)]
            # A data set that seeds by index gives the same samples in each epoch, as any other does.
            is_felt = in_model or record.data is None or len({use.data for use in same}) > 1
            # Without one, the batches themselves are drawn from a stream that an evaluation sets back.
            is_felt |= not record.has_loader and any(each.has_inference for each in latest)
            if len(same) == _TIMES and is_felt:
                seed = {"numpy": "numpy.random.seed", "python": "random.seed"}.get(name, "torch.manual_seed")
                yield from self._rule.broken(
                    [source.rank],
                    record.step,
                    f"the {name} generator has given the same numbers in steps "
                    f"{same[0].step}, {same[1].step} and {same[2].step}, so what they sample repeats",
                    f"Look for a call of {seed}() in the loop or the evaluation, and give that code a "
                    "generator of its own",
                    generator=name,
                    steps=[use.step for use in same],
                )
