"""An update with gradients and a rate moves some weight. `stalled_parameter` names single tensors, later."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule, at, optimizer_in

_UPDATES = 32
# Beside their peaks. Updates vanish by design once training has converged, and at the end of a decay.
_NEGLIGIBLE_GRADIENT, _NEGLIGIBLE_RATE = 0.01, 0.1


@dataclass
class _Optimizer:
    weights: int = 0
    updates: int = 0
    since_step: int = 0
    rate: float = 0.0
    peak_rate: float = 0.0
    peak_norm: float = 0.0


class WeightsStill(Detector):
    wants = (LoopEvents, StepRecord)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "no_learning", "weights_still")
        self._optimizers: dict[int | None, Recent[int, _Optimizer]] = defaultdict(Recent)
        # Until its step's record tells whether a loss scaler skipped the update.
        self._waiting: dict[int | None, LoopEvents] = {}

    def observe(self, source: Source, record: LoopEvents | StepRecord) -> Iterator[Finding]:
        if isinstance(record, LoopEvents):
            if is_first_replica(self.job, source.rank):
                self._waiting[source.rank] = record
        elif (events := self._waiting.pop(source.rank, None)) and not record.skipped:
            for event in events.events:
                if isinstance(event, Updated):
                    yield from self._judge(source.rank, events, event)

    def _judge(self, rank: int | None, record: LoopEvents, update: Updated) -> Iterator[Finding]:
        if not (update.before and update.rates):
            return
        state = self._optimizers[rank][update.optimizer] = self._optimizers[rank].get(
            update.optimizer, _Optimizer()
        )
        rate, last_rate, norm = update.rates[0], state.rate, update.before.norm / (update.loss_scale or 1)
        state.rate, state.peak_rate, state.peak_norm = (
            rate,
            max(state.peak_rate, rate),
            max(state.peak_norm, norm),
        )
        if update.before.weights != state.weights:
            state.weights, state.updates, state.since_step = update.before.weights, 0, record.step
        # A rate that still rises is warming up.
        elif (
            _NEGLIGIBLE_RATE * state.peak_rate < rate <= last_rate
            and norm > _NEGLIGIBLE_GRADIENT * state.peak_norm
        ):
            state.updates += 1
        if state.updates >= _UPDATES:
            yield from self._rule.broken(
                [rank],
                record.step,
                f"{optimizer_in(record, update.optimizer)} steps{at(record, Updated)} with gradients and a "
                f"rate of {rate:g}, but no sampled weight has changed since step {state.since_step}",
                "Look for a compiled or wrapped step() that does nothing, or updates too small for the dtype",
                since_step=state.since_step,
            )
