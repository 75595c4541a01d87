"""Replicas that the vote on weights leaves out: after an update without averaging, and in their buffers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import StepDigests, Unaveraged
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import Replicas
from rankwatch_agent.detect.by_step import ByStep
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, in_order
from rankwatch_agent.detect.rules import Rule
from rankwatch_agent.detect.wording import and_more_tensors

# Local SGD that is written by hand lets replicas meet as rarely as every 500 steps.
_STEPS_APART, _STEPS_APART_BY_THE_END = 600, 16
_BUFFER_STEPS = 16


@dataclass
class _Drift:
    since_step: int
    step: int = 0
    ranks: list[int | None] = field(default_factory=list)
    has_met: bool = False


class ReplicasApart(Detector):
    wants = (Unaveraged, StepDigests)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._not_averaged = Rule(self, "replica_divergence", "not_averaged")
        self._buffer_rule = Rule(self, "replica_divergence", "buffers")
        self._weights: dict[Replicas, ByStep[Unaveraged]] = defaultdict(ByStep)
        self._buffers: dict[Replicas, ByStep[dict[str, int]]] = defaultdict(ByStep)
        self._drifts: dict[Replicas, _Drift] = {}
        # The values that a buffer has had on one rank since the replicas last agreed on it.
        self._apart: dict[tuple[Replicas, str], set[int]] = defaultdict(set)

    def observe(self, source: Source, record: Unaveraged | StepDigests) -> tuple[()]:
        if isinstance(record, Unaveraged):
            self._weights[record.replicas].add(record.step, source.rank, record)
        elif record.replicas and record.buffers:
            self._buffers[record.replicas].add(record.step, source.rank, record.buffers)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for replicas, by_step in self._weights.items():
            for number, records in by_step.take(step):
                self._follow_weights(replicas, number, records)
        yield from self._judge_drifts(_STEPS_APART)
        for replicas, buffers in self._buffers.items():
            for number, digests in buffers.take(step):
                if len(digests) > 1:
                    yield from self._judge_buffers(replicas, number, digests)

    def finish(self) -> Iterator[Finding]:
        return self._judge_drifts(_STEPS_APART_BY_THE_END)

    def _follow_weights(self, replicas: Replicas, step: int, records: dict[int | None, Unaveraged]) -> None:
        drift = self._drifts.setdefault(replicas, _Drift(min(each.since_step for each in records.values())))
        if len({record.weights for record in records.values()}) > 1:
            drift.step, drift.ranks = step, in_order(records)
        elif len(records) > 1 and drift.ranks:
            drift.has_met = True

    def _judge_drifts(self, steps: int) -> Iterator[Finding]:
        for replicas, drift in self._drifts.items():
            if not drift.has_met and drift.step - drift.since_step >= steps:
                yield from self._not_averaged.broken(
                    drift.ranks,
                    drift.since_step,
                    "DistributedDataParallel let an update go by without averaging the gradients, and the "
                    f"replicas' weights still differ at step {drift.step}",
                    "Run the last backward pass of each update outside no_sync(), with "
                    "require_backward_grad_sync on",
                    group=replicas.name,
                    last_agreed_step=drift.since_step,
                )

    def _judge_buffers(
        self, replicas: Replicas, step: int, digests: dict[int | None, dict[str, int]]
    ) -> Iterator[Finding]:
        ranks, names = in_order(digests), []
        for name, first in digests[ranks[0]].items():
            values = self._apart[replicas, name]
            if all(own.get(name, first) == first for own in digests.values()):
                values.clear()
            elif len(values) < _BUFFER_STEPS:
                values.add(first)
            if len(values) >= _BUFFER_STEPS:
                names.append(name)
        if names:
            yield from self._buffer_rule.broken(
                ranks,
                step,
                f"each replica has for {_BUFFER_STEPS} steps written its own values to the buffer "
                f"{and_more_tensors(names[0], len(names))}, and a save will hold one rank's only",
                "All-reduce what updates it, or let DistributedDataParallel broadcast buffers",
                tensor=names[0],
                group=replicas.name,
                tensors=names,
            )
