"""Data-parallel ranks get different batches, and keep random streams apart that were apart."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from rankwatch.schema.findings import Finding
from rankwatch.schema.history import Restored
from rankwatch.schema.loop import StepDigests
from rankwatch.schema.records import Source
from rankwatch_agent.detect.by_step import ByStep
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, in_order
from rankwatch_agent.detect.rules import Rule

# One synthetic batch or the full data set is the same on each step as well, so values must also be new.
_BATCHES, _STATES = 8, 3
# Seeds that a job gives its ranks lie close together. Those that torch picks do not.
_SEEDS_APART = 1 << 24


class RanksAlike(Detector):
    wants = (StepDigests, Restored)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps: ByStep[StepDigests] = ByStep()
        self._data = Rule(self, "repeated_data", "across_ranks")
        self._stream = Rule(self, "repeated_data", "shared_random_stream")
        # What ranks have shared on each step since they last shared nothing.
        self._shared_batches: set[Hashable] = set()
        self._shared_states: dict[str, set[Hashable]] = defaultdict(set)
        self._steps_apart: Counter[str] = Counter()
        # Whether a generator began alike on all ranks. It may then drift apart by chance, and meet again.
        self._began_alike: dict[str, bool] = {}
        self._seeds_at_resume: dict[int | None, int] = {}

    def observe(self, source: Source, record: StepDigests | Restored) -> tuple[()]:
        if isinstance(record, Restored):
            if record.is_resume and record.seed is not None:
                self._seeds_at_resume[source.rank] = record.seed
        elif not record.is_alone:
            self._steps.add(record.step, source.rank, record)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for number, records in self._steps.take(step):
            if len(peers := self._data_parallel(records)) > 1:
                yield from self._judge_data(number, peers)
                for name in next(iter(peers.values())).random_after:
                    yield from self._judge_stream(number, name, peers)

    def _data_parallel(self, records: dict[int | None, StepDigests]) -> dict[int | None, StepDigests]:
        """The first along every other axis: ranks that split a model or a sequence share a batch."""
        peers = {}
        for rank, record in records.items():
            mesh = self.job.ranks[rank].mesh if rank in self.job.ranks else {}
            if "data" in mesh and not any(axis.rank for name, axis in mesh.items() if name != "data"):
                peers[mesh["data"].rank] = rank, record
        return dict(peers.values())

    def _judge_data(self, step: int, peers: dict[int | None, StepDigests]) -> Iterator[Finding]:
        data = {rank: record.data for rank, record in peers.items()}
        value, ranks = _most_shared(data)
        # Groups of equal size may be sequence parallelism that no mesh tells of.
        if len(ranks) < len(peers):
            self._shared_batches.clear()
        elif len(self._shared_batches) < _BATCHES:
            self._shared_batches.add(value)
        if len(self._shared_batches) >= _BATCHES:
            yield from self._data.broken(
                ranks,
                step,
                f"these data-parallel ranks have trained on the same batch for {_BATCHES} steps in a row",
                "Give the loader a DistributedSampler, or add the rank to the data's seed",
            )

    def _judge_stream(self, step: int, name: str, peers: dict[int | None, StepDigests]) -> Iterator[Finding]:
        value, ranks = _most_shared({rank: record.random_after.get(name) for rank, record in peers.items()})
        shared = self._shared_states[name]
        if name not in self._began_alike:
            was_seeded_by_rank = name in ("torch", "cuda") and self._were_seeded_apart(peers)
            self._began_alike[name] = len(ranks) > 1 and not was_seeded_by_rank
            self._steps_apart[name] = _STATES * was_seeded_by_rank
        has_one_seed = name == "torch" and len({record.seed for record in peers.values()}) == 1
        if len(ranks) < 2 and not (has_one_seed or self._began_alike[name]):
            self._steps_apart[name] += 1
        if len(ranks) < len(peers):
            shared.clear()
        elif self._steps_apart[name] >= _STATES and len(shared) < _STATES:
            shared.add(value)
        if len(shared) >= _STATES:
            yield from self._stream.broken(
                ranks,
                step,
                f"these ranks had their own streams of the {name} generator, and now draw the same numbers",
                "Look for code that seeds all ranks alike, or loads one rank's state into all",
                generator=name,
            )

    def _were_seeded_apart(self, peers: dict[int | None, StepDigests]) -> bool:
        """Before a resume, which may have given them all one rank's state."""
        seeds = {self._seeds_at_resume[rank] for rank in peers if rank in self._seeds_at_resume}
        return len(seeds) == len(peers) and max(seeds) - min(seeds) < _SEEDS_APART


def _most_shared(values: Mapping[int | None, int | None]) -> tuple[int | None, list[int | None]]:
    value = Counter(values.values()).most_common(1)[0][0]
    return value, in_order(rank for rank, own in values.items() if own == value and own is not None)
