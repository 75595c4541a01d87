"""The memory of a rank's tensors on its GPU, and what that GPU can do at most."""

import time
from typing import Any

from rankwatch.probes.memory import capacity
from rankwatch.schema.steps import DETAILS, StepRecord
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step
from rankwatch.tensors.device import cuda_in_use

_PERIOD_S = 0.25
# Dense 16-bit TFLOP/s, from the makers' data sheets. The first whose words are all in the name counts.
_PEAK_TFLOPS = (
    ("H100 PCIe", 756),
    ("H100 NVL", 835),
    ("H200 NVL", 835),
    ("H100", 989),
    ("H200", 989),
    ("GH200", 989),
    ("GB200", 2500),
    ("B200", 2250),
    ("A100", 312),
    ("A800", 312),
    ("L40S", 362),
    ("L4", 121),
    ("A10", 125),
    ("V100 PCIe", 112),
    ("V100", 125),
    ("T4", 65),
    ("MI300X", 1307),
    ("MI325X", 1307),
)


class DeviceMemory(Probe):
    """Joins the session's probes on a GPU only."""

    name = "device memory"
    work = DETAILS
    _has_looked = False

    def before_first_update(self, step: Step) -> None:
        recorder = self.recorder
        if not self._has_looked and recorder.rank.device.startswith("cuda") and (cuda := cuda_in_use()):
            self._has_looked = True
            device = cuda.get_device_properties(recorder.rank.device)
            capacity(recorder).note_device(device.total_memory, peak_flops(device.name))
            recorder.add_probes("framework", [_Allocated])


class _Allocated(Probe):
    name = "device memory"
    _due_s = 0.0

    def step_end(self, step: Step) -> None:
        if (now_s := time.monotonic()) >= self._due_s:
            self._due_s = now_s + _PERIOD_S
            # The allocator's own count: it asks nothing of the device.
            stats: Any = cuda_in_use().memory_stats_as_nested_dict(self.recorder.rank.device)
            allocated = stats.get("allocated_bytes", {}).get("all", {}).get("current")

            def complete(record: StepRecord) -> None:
                record.device_bytes = allocated

            step.defer(None, complete)


def peak_flops(name: str) -> float | None:
    words = set(name.upper().replace("-", " ").split())
    return next(
        (peak * 1e12 for model, peak in _PEAK_TFLOPS if words.issuperset(model.upper().split())), None
    )
