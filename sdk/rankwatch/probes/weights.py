"""Fingerprints weights and optimizer state after one update and before the next: nothing should change in
between."""

from rankwatch.schema.tensors import STATE_AFTER, STATE_BEFORE, WEIGHT_AFTER, WEIGHT_BEFORE
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors.watched import Watched

_WEIGHTS, _STATE = "weights", "optimizer state"
_VOTE = "the replica vote"


class Weights(Probe):
    name = "weight"
    _step_read_after: int | None = None

    def before_first_update(self, step: Step) -> None:
        if not step.checked:
            return
        coverage = self.recorder.coverage
        weights, state = record_weights_and_state(self.recorder, step.number, WEIGHT_BEFORE, STATE_BEFORE)
        if not weights:
            coverage.miss(_WEIGHTS, "no model was found; name it with rankwatch.watch")
            return
        self._count(_WEIGHTS, len(weights), step)
        if state:
            self._count(_STATE, len(state), step)
        else:
            coverage.miss(_STATE, self.recorder.source.why_no_state)
        if replicated := sum(weight.info.replicas is not None for weight in weights):
            coverage.count("replica fingerprints", replicated)
        elif (self.recorder.rank.placement.world_size or 1) > 1:
            coverage.skip(_VOTE, "no weight is known to be the same on another rank")

    def _count(self, check: str, tensors: int, step: Step) -> None:
        self.recorder.coverage.count(check, tensors)
        if self._step_read_after == step.number - 1:
            self.recorder.coverage.count(f"{check} between steps", tensors)

    def step_end(self, step: Step) -> None:
        if step.precedes_check and step.updated:
            record_weights_and_state(self.recorder, step.number, WEIGHT_AFTER, STATE_AFTER)
            self._step_read_after = step.number


def record_weights_and_state(
    recorder: Recorder, step: int, weight_scope: str, state_scope: str
) -> tuple[list[Watched], list[Watched]]:
    """Returns what it has read."""
    source = recorder.source
    weights = source.weights()
    state = [each for optimized in source.optimized() for each in optimized.watched(scalars=True)]
    recorder.tables.record(weight_scope, step, weights, source.versions(weights))
    recorder.tables.record(state_scope, step, state, source.versions(state))
    return weights, state
