"""Monitors of what an update reads and writes: parameters, reduced gradients and optimizer moments."""

from typing import Any

from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.monitors import (
    GRADIENT_REDUCED,
    OPTIMIZER,
    OPTIMIZER_MOMENT,
    PARAM,
    PARAMETER_AFTER,
    PARAMETER_BEFORE,
    WEIGHT_GRAD,
)
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors import read_later


class AroundUpdate(Probe):
    name = "parameter monitor"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitoring = monitoring(recorder)
        self._has_gradients = False

    def before_first_update(self, step: Step) -> None:
        if self._monitoring.active(PARAM):
            self._record_parameters(PARAMETER_BEFORE, step)

    def before_update(self, step: Step, optimizer: Any) -> None:
        if self._monitoring.active(WEIGHT_GRAD, GRADIENT_REDUCED):
            source = self.recorder.source
            gradients = self._monitoring.targets(WEIGHT_GRAD, source.gradients(optimizer))
            scale = source.gradient_scale(optimizer)
            self.recorder.tables.record(
                GRADIENT_REDUCED, step.number, gradients, scale=None if scale is None else read_later(scale)
            )
            self._has_gradients |= bool(gradients)

    def step_end(self, step: Step) -> None:
        if self._monitoring.active(PARAM):
            self._monitoring.account(PARAM, self._record_parameters(PARAMETER_AFTER, step))
        if self._monitoring.active(WEIGHT_GRAD):
            is_left_out = not self._monitoring.active(WEIGHT_GRAD, GRADIENT_REDUCED)
            self._monitoring.account(WEIGHT_GRAD, self._has_gradients or is_left_out)
            self._has_gradients = False
        if self._monitoring.active(OPTIMIZER):
            state = [each for optimized in self.recorder.source.optimized() for each in optimized.watched()]
            moments = self._monitoring.targets(OPTIMIZER, state)
            self.recorder.tables.record(OPTIMIZER_MOMENT, step.number, moments)
            self._monitoring.account(OPTIMIZER, bool(moments), "no optimizer state matches its targets")

    def _record_parameters(self, scope: str, step: Step) -> bool:
        parameters = self._monitoring.targets(PARAM, self.recorder.source.weights())
        if self._monitoring.active(PARAM, scope):
            self.recorder.tables.record(scope, step.number, parameters)
        return bool(parameters)
