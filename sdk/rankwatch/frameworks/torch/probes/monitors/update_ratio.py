"""The size of each parameter's update beside the parameter's own, from a copy taken before the update."""

import torch

from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.monitors import PARAM, UPDATE_RATIO
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Divisor, Readings
from rankwatch.tensors import measure
from rankwatch.tensors.rows import Unreadable
from rankwatch.tensors.torch_tensors import plain, unobserved
from rankwatch.tensors.watched import Watched

# The copies must not run a job out of memory. Past this, large parameters are sampled.
MAX_COPIED_ELEMENTS = 1 << 26
_ALWAYS_WHOLE_ELEMENTS = 1 << 14


class UpdateRatio(Probe):
    name = "update ratio"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitoring = monitoring(recorder)
        self._copies: dict[str, torch.Tensor] = {}
        self._stride = 1

    def before_first_update(self, step: Step) -> None:
        if not self._monitoring.active(PARAM, UPDATE_RATIO):
            return
        with unobserved():
            parameters = self._parameters()
            total = sum(tensor.numel() for _, tensor in parameters)
            # Odd, so that it walks through every column of a matrix whose width is a power of two.
            self._stride = -(-total // MAX_COPIED_ELEMENTS) | 1
            self._copies = {info.name: self._sample(tensor).clone() for info, tensor in parameters}
        if self._stride > 1:
            self.recorder.coverage.skip(
                "exact update ratios", f"those of large parameters are from one element in {self._stride}"
            )

    def step_end(self, step: Step) -> None:
        copies, self._copies = self._copies, {}
        if not copies:
            return
        with unobserved():
            samples = [Watched(info, self._sample(tensor)) for info, tensor in self._parameters()]
            pairs = [
                (after, before)
                for after in samples
                if (before := copies.get(after.info.name)) is not None and before.shape == after.tensor.shape
            ]
            sizes = measure([before for _, before in pairs])
            updates = [Watched(info, torch.sub(after, before, out=before)) for (info, after), before in pairs]
        divisor = Divisor(sizes.ready, lambda: sizes.stats()["norm"])
        self.recorder.tables.put(UPDATE_RATIO, step.number, [Readings.of(updates)], divisor=divisor)

    def _parameters(self) -> list[Watched]:
        parameters = []
        for info, tensor in self._monitoring.targets(PARAM, self.recorder.source.weights()):
            try:
                tensor = plain(tensor) if isinstance(tensor, torch.Tensor) else None
            except Unreadable:
                continue
            if (
                tensor is not None
                and tensor.is_floating_point()
                and tensor.itemsize > 1
                and not tensor.is_sparse
            ):
                parameters.append(Watched(info, tensor))
        return parameters

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        is_whole = self._stride == 1 or tensor.numel() <= _ALWAYS_WHOLE_ELEMENTS
        return tensor if is_whole else tensor.reshape(-1)[:: self._stride]
