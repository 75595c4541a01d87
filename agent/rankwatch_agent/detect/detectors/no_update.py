"""An optimizer whose parameters get gradients steps."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.loop import Backward, Called, LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule, at, optimizer_in

# At the end of the training, and while it runs: until then its stage may be yet to come.
_PASSES_BY_THE_END, _PASSES, _STEPS = 16, 512, 1000


@dataclass
class _Idle:
    weights: int
    first_step: int
    name: str
    line: str
    step: int = 0
    # Backward passes that gave it gradients, those of them that began from none, and others' updates since.
    passes: int = 0
    from_none: int = 0
    other_updates: int = 0


class NoUpdate(Detector):
    wants = (LoopEvents, RankEnd)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "training_loop", "no_update")
        # By rank and optimizer. None once it has stepped, or something else has moved its weights.
        self._idle: dict[int | None, Recent[int, _Idle | None]] = defaultdict(Recent)
        # The latest forward pass was one for saliency, an attack or the like.
        self._is_analysis: dict[int | None, bool] = {}
        self._was_cut_short = False

    def observe(self, source: Source, record: LoopEvents | RankEnd) -> Iterator[Finding]:
        if isinstance(record, RankEnd):
            self._was_cut_short = True
            return
        if not is_first_replica(self.job, source.rank):
            return
        own = self._idle[source.rank]
        for event in record.events:
            if isinstance(event, Called):
                self._is_analysis[source.rank] = event.inputs_need_gradient and event.mode == "eval"
            elif isinstance(event, Updated):
                own[event.optimizer] = None
                for other in filter(None, own.values()):
                    other.other_updates += 1
            elif isinstance(event, Backward) and not self._is_analysis.get(source.rank):
                _count(own, record, event)
        for idle in filter(None, own.values()):
            if idle.from_none >= _PASSES or idle.step - idle.first_step >= _STEPS:
                yield from self._report(source.rank, idle, "warning")
            elif idle.passes >= _PASSES and None not in own.values():
                # Its first accumulation may still be under way.
                yield from self._report(source.rank, idle, "info")

    def finish(self) -> Iterator[Finding]:
        for rank, own in self._idle.items():
            for idle in filter(None, own.values()):
                if min(idle.passes, max(idle.from_none, idle.other_updates)) >= _PASSES_BY_THE_END:
                    yield from self._report(rank, idle, "warning")
                elif idle.passes >= _PASSES_BY_THE_END and None not in own.values():
                    # A job that was stopped may have been within its first accumulation.
                    is_whole = rank in self.job.exited and not self._was_cut_short
                    yield from self._report(rank, idle, "warning" if is_whole else "info")

    def _report(self, rank: int | None, idle: _Idle, severity: Severity) -> Iterator[Finding]:
        return self._rule.broken(
            [rank],
            idle.step,
            f"{idle.name} has never stepped, though at least {idle.passes} backward passes{idle.line} gave "
            "its parameters gradients",
            "Call its step() after backward()",
            severity,
            backward_passes=idle.passes,
        )


def _count(own: Recent[int, _Idle | None], record: LoopEvents, event: Backward) -> None:
    for number, after in event.after.items():
        before = event.before.get(number)
        if before and after.norm and after.gradients != before.gradients:
            if number not in own:
                name = optimizer_in(record, number)
                own[number] = _Idle(after.weights, record.step, name, at(record, Backward))
            if (idle := own[number]) and idle.weights == after.weights:
                idle.step, idle.passes = record.step, idle.passes + 1
                idle.from_none += not before.norm
            else:
                own[number] = None
