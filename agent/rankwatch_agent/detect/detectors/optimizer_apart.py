"""The optimizers hold the parameters that backward reaches."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Backward, Called, LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.rules import Rule, at, optimizer_in

_STEPS = 12


class OptimizerApart(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "training_loop", "optimizer_apart")
        # By rank: the optimizers' weights, and the steps in a row in which they got no gradient.
        self._idle: dict[int | None, tuple[list[int], int]] = {}

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        updates = [event for event in record.events if isinstance(event, Updated)]
        passes = [event for event in record.events if isinstance(event, Backward)]
        earlier, steps = self._idle.pop(source.rank, ([], 0))
        is_reached = any(sample.norm for each in passes for sample in each.after.values())
        has_run = passes or any(isinstance(event, Called) for event in record.events)
        if is_reached or not (updates and has_run and all(update.is_empty for update in updates)):
            return
        # An optimizer may have gradients that it keeps elsewhere. Its weights move then.
        weights = [update.before.weights for update in updates if update.before]
        steps = steps + 1 if weights == earlier else 1
        self._idle[source.rank] = weights, steps
        if steps >= _STEPS and is_first_replica(self.job, source.rank):
            yield from self._rule.broken(
                [source.rank],
                record.step,
                f"{_STEPS} steps in a row have given no gradient to any parameter of "
                f"{optimizer_in(record, updates[0].optimizer)}, so its updates{at(record, Updated)} "
                "do nothing",
                "Build the optimizer after the model's last copy, and see that the loss is not detached"
                if passes
                else "Call loss.backward() before optimizer.step()",
            )
