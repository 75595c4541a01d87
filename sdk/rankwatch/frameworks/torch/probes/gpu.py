"""Starts the GPU kernel's trials and the device clock, once a model trains on a GPU. Reports its failure."""

import time

import torch

from rankwatch.frameworks.torch import early_hangs
from rankwatch.frameworks.torch.device_clock import device_clock
from rankwatch.frameworks.torch.loaded_counts import follow_loads
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.hardware import DeviceError
from rankwatch.schema.steps import DETAILS, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.tensors import TRITON
from rankwatch.tensors import device as devices
from rankwatch.tensors import triton_trial
from rankwatch.tensors.device import capturing, cuda_in_use
from rankwatch.tensors.torch_tensors import unobserved


class Gpu(Probe):
    name = "GPU"
    work = DETAILS
    _has_tried = _has_failed = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        triton_trial.allowed = recorder.settings[TRITON]
        self._clock = device_clock(recorder)
        follow_loads(self.part)
        guarded(early_hangs.PART)(early_hangs.EarlyWatch(recorder).install)()

    def phase_begin(self, name: str) -> None:
        """The trials start a pass ahead of the first check, which without a verdict would be far slower."""
        if name == FORWARD and not self._has_tried and cuda_in_use() and not capturing():
            self._has_tried = True
            weights = (place.parameter() for place in torch_source(self.recorder).places)
            kinds = {(each.device, each.dtype) for each in weights if each is not None and each.is_cuda}
            # Under mixed precision the gradients are of a dtype that no weight shows.
            usual = {(device, dtype) for device, _ in kinds for dtype in (torch.float32, torch.bfloat16)}
            with unobserved():
                for device, dtype in kinds | usual:
                    if dtype in triton_trial.ALL_DTYPES:
                        triton_trial.trial(device, dtype)

    def before_first_update(self, step: Step) -> None:
        if self._clock.device is None and cuda_in_use():
            used = (weight.tensor.device for weight in torch_source(self.recorder).weights())
            if device := next((device for device in used if device.type == "cuda"), None):
                self._clock.follow(device)

    def background(self) -> None:
        if self._clock.device is not None and not self._has_failed:
            self._clock.place()
        if devices.failure and not self._has_failed:
            self._has_failed = True
            step = self.recorder.step.number
            self.recorder.emit(DeviceError(detail=devices.failure, time_ns=time.time_ns(), step=step))

    close = background
