"""Monitors parameters' gradients before the reduction: their sum over a step, or each micro-batch's own."""

from rankwatch.frameworks.torch.gradient_hooks import GradientHooks, latest_of_each
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.monitors import GRADIENT_UNREDUCED, WEIGHT_GRAD
from rankwatch.schema.steps import BACKWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Readings, unscaling
from rankwatch.tensors import capturing

_CHECK = "the weight_grad monitor, before reduction"


class UnreducedGradients(Probe):
    name = "unreduced gradient monitor"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitoring = monitoring(recorder)
        self._source = torch_source(recorder)
        self._hooks = GradientHooks(recorder, self.part)
        # By micro-batch, or None for the sum. They wait for the loss scale, which only the update tells.
        self._readings: dict[int | None, list[Readings]] = {}
        self._passes = 0
        self._each_pass = False

    def phase_begin(self, name: str) -> None:
        monitor = self._monitoring.active(WEIGHT_GRAD, GRADIENT_UNREDUCED) if name == BACKWARD else None
        if monitor is None or capturing():
            return
        self._passes += 1
        # Where gradients are sharded, each micro-batch's is reduced at once and no local sum exists.
        self._each_pass = monitor.per_micro_batch or self._source.gathers_weights
        for each in self._source.accumulators():
            if not monitor.matches(each.name):
                continue
            if self._each_pass:
                self._hooks.on_arrival(each.name, each.leaf, each.fragment)
            else:
                self._hooks.on_accumulation(each)

    def phase_end(self, name: str) -> None:
        if name != BACKWARD or not self._passes:
            return
        self._hooks.remove()
        micro_batch = self._passes - 1 if self._each_pass else None
        self._readings[micro_batch] = latest_of_each(self._readings.get(micro_batch, []) + self._hooks.take())

    def step_end(self, step: Step) -> None:
        if not (self._passes or self._monitoring.active(WEIGHT_GRAD, GRADIENT_UNREDUCED)):
            return
        # An optimizer that runs inside backward ends the step there.
        self.phase_end(BACKWARD)
        for micro_batch, readings in self._readings.items():
            self.recorder.tables.put(
                GRADIENT_UNREDUCED, step.number, readings, unscaling(step.loss_scale), micro_batch
            )
        if any(self._readings.values()):
            self.recorder.coverage.count(_CHECK)
        else:
            self.recorder.coverage.miss(_CHECK, "backward reached none of its targets")
        self._readings, self._passes = {}, 0
