"""On checked steps of a job with peers, reads every gradient before the reduction hides its origin."""

import math

import numpy as np

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.gradient_hooks import GradientHooks, latest_of_each
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.integrity import LOCAL_GRADIENT, LocalGradientNorm
from rankwatch.schema.records import Record
from rankwatch.schema.steps import BACKWARD, DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import unscaling
from rankwatch.tensors import capturing

_CHECK = "all gradients before reduction"


class AllLocalGradients(Probe):
    name = "unreduced gradient"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._hooks = GradientHooks(recorder, self.part)
        self._has_peers = False
        self._passes = self._passes_last_time = 0

    def start(self) -> None:
        self._has_peers = (self.recorder.rank.placement.world_size or 1) > 1

    def phase_begin(self, name: str) -> None:
        if name == BACKWARD and self._has_peers:
            self._passes += 1
            # Only the sum after the last micro-batch matters, and the last check told how many there are.
            if self._passes >= self._passes_last_time and not capturing():
                for accumulator in torch_source(self.recorder).accumulators():
                    self._hooks.on_accumulation(accumulator)

    def phase_end(self, name: str) -> None:
        if self._passes and name == BACKWARD:
            self._hooks.remove()

    def step_end(self, step: Step) -> None:
        if not self._passes:
            return
        self._passes_last_time, self._passes = self._passes, 0
        self._hooks.remove()
        readings, scale = latest_of_each(self._hooks.take()), unscaling(step.loss_scale)
        if not readings:
            self.recorder.coverage.miss(_CHECK, "no parameter got a gradient from backward")
            return
        self.recorder.coverage.count(_CHECK, len(readings))
        self.recorder.tables.put(LOCAL_GRADIENT, step.number, readings, divisor=scale)

        def build() -> list[Record]:
            norms = [float(each.measurement.stats()["norm"][0]) for each in readings]
            norm = math.hypot(*norms) / float(scale.value() if scale else 1)
            largest = readings[int(np.argmax(norms))].infos[0].name
            return [LocalGradientNorm(step=step.number, norm=norm, largest=largest)]

        # The table ahead of it in the queue has waited for the device.
        self.recorder.queue.put(Deferred(lambda: True, build))
