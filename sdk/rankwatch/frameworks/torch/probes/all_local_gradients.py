"""On checked steps of a job with peers, reads every gradient before the reduction hides its origin."""

import math

import numpy as np

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.ddp import DdpLayout
from rankwatch.frameworks.torch.held_gradients import HeldGradients
from rankwatch.frameworks.torch.layout import Accumulator, Place
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.integrity import LOCAL_GRADIENT, LocalGradientNorm
from rankwatch.schema.records import Record
from rankwatch.schema.steps import BACKWARD, DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Divisor, unscaling
from rankwatch.tensors import capturing

_CHECK = "all gradients before reduction"


class AllLocalGradients(Probe):
    name = "unreduced gradient"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._hooks = HeldGradients(recorder, self.part)
        self._has_peers = False
        self._passes = self._passes_last_time = 0

    def start(self) -> None:
        self._has_peers = (self.recorder.rank.placement.world_size or 1) > 1

    def phase_begin(self, name: str) -> None:
        if name == BACKWARD and self._has_peers:
            self._passes += 1
            # Only the sum after the last micro-batch matters, and the last check told how many there are.
            if self._passes >= self._passes_last_time and not capturing():
                source = torch_source(self.recorder)
                places = {place.name: place for place in source.places}
                for each in source.accumulators():
                    self._hooks.on_accumulation(each, _is_reduced_in_a_copy(each, places.get(each.name)))

    def phase_end(self, name: str) -> None:
        if self._passes and name == BACKWARD:
            self._hooks.remove()

    def step_end(self, step: Step) -> None:
        if not self._passes:
            return
        self._passes_last_time, self._passes = self._passes, 0
        self._hooks.remove()
        readings, scale = self._hooks.take(), unscaling(step.loss_scale)
        if not readings:
            self.recorder.coverage.miss(_CHECK, "no parameter got a gradient from backward")
            return
        names = [info.name for each in readings for info in each.infos]
        # A parameter is read again in each pass that reaches it, and its last row has the sum.
        rows = list({name: row for row, name in enumerate(names)}.values())
        is_last = np.zeros(len(names))
        is_last[rows] = 1
        divisor = Divisor(
            lambda: not scale or scale.ready(), lambda: is_last * (scale.value() if scale else 1)
        )
        self.recorder.coverage.count(_CHECK, len(rows))
        self.recorder.tables.put(LOCAL_GRADIENT, step.number, readings, divisor=divisor)

        def build() -> list[Record]:
            norms = np.concatenate([each.measurement.stats()["norm"] for each in readings])[rows]
            norm = math.hypot(*norms.tolist()) / float(scale.value() if scale else 1)
            return [LocalGradientNorm(step=step.number, norm=norm, largest=names[rows[np.argmax(norms)]])]

        # The table ahead of it in the queue has waited for the device.
        self.recorder.queue.put(Deferred(lambda: True, build))


def _is_reduced_in_a_copy(accumulator: Accumulator, place: Place | None) -> bool:
    """Other frameworks, and users' own hooks, may reduce a gradient in place without a trace."""
    if place is None or accumulator.fragment is not None:
        return False
    if isinstance(place.layout, DdpLayout):
        # Only a gradient that is there before the pass can be a view of its bucket.
        return accumulator.leaf.grad is None or not place.layout.wrapper.gradient_as_bucket_view
    # Under FSDP2, backward gives the gradient to a gathered stand-in.
    return hasattr(place.layout.wrapper, "_get_fsdp_state") and accumulator.leaf is not place.parameter()
