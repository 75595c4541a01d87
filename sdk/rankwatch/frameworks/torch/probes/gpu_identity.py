"""Tells the agent which GPU this rank trains on."""

import torch

from rankwatch.schema.hardware import RankGpu
from rankwatch.session.probe import Probe


class GpuIdentity(Probe):
    name = "GPU identity"
    _device = ""

    def background(self) -> None:
        device = self.recorder.rank.device
        # Asking before the user has would start CUDA, which forked data workers cannot live with.
        if device != self._device and device.startswith("cuda") and torch.cuda.is_initialized():
            self._device = device
            if uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None):
                self.recorder.emit(RankGpu(uuid=f"GPU-{uuid}"), "GPU")
