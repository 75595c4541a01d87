"""Starts the GPU kernel's trials and the device clock, once a model trains on a GPU."""

import torch

from rankwatch.frameworks.torch.device_clock import device_clock
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.steps import DETAILS, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.tensors import TRITON
from rankwatch.tensors import triton_trial
from rankwatch.tensors.device import capturing, cuda_in_use
from rankwatch.tensors.torch_tensors import unobserved


class Gpu(Probe):
    name = "GPU"
    work = DETAILS
    _has_tried = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        triton_trial.allowed = recorder.settings[TRITON]
        self._clock = device_clock(recorder)

    def phase_begin(self, name: str) -> None:
        """The trials start a pass ahead of the first check, which without a verdict would be far slower."""
        if name == FORWARD and not self._has_tried and cuda_in_use() and not capturing():
            self._has_tried = True
            weights = (place.parameter() for place in torch_source(self.recorder).places)
            kinds = {(each.device, each.dtype) for each in weights if each is not None and each.is_cuda}
            with unobserved():
                for device, dtype in kinds | {(device, torch.float32) for device, _ in kinds}:
                    if dtype in triton_trial.DTYPES:
                        triton_trial.trial(device, dtype)

    def before_first_update(self, step: Step) -> None:
        if self._clock.device is None and cuda_in_use():
            devices = (weight.tensor.device for weight in torch_source(self.recorder).weights())
            if device := next((device for device in devices if device.type == "cuda"), None):
                self._clock.follow(device)
