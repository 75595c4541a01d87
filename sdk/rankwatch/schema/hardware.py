"""The node and its GPUs. Metrics take OpenTelemetry's own names where it has them."""

from typing import Literal

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Record


class Headroom(Record):
    """How much is left of something that a job dies without."""

    resource: Literal["disk", "memory", "shared memory"]
    free_bytes: int
    total_bytes: int
    # The mount point, or "cgroup" where a container's limit is the tighter one.
    where: str = ""


class RankGpu(Record):
    """The GPU that a rank trains on, by NVML's name for it. Indices and pids differ inside a container."""

    uuid: str


class GpuUnwatched(Record):
    """The agent cannot read the health of the GPU that this rank trains on."""

    reason: str


class DeviceError(Record):
    """A rank's GPU has failed for good, as after an illegal access. The job may not have noticed yet."""

    detail: str
    time_ns: int
    step: int


class GpuHealth(Record):
    """One GPU's error counters. Its source is the rank on that GPU. None: the GPU does not report it."""

    uuid: str
    index: int
    model: str
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None
    remapped_rows: int | None = None
    remap_failed: bool = False
    # Why the clocks are held down now.
    throttles: list[str] = []
    # XID events since the record before.
    xids: list[int] = []
    # The driver can no longer reach it.
    lost: bool = False


CPU_UTILIZATION = Metric("system.cpu.utilization", "gauge", "1", "Share of the node's CPU time in use.")
MEMORY_USAGE = Metric(
    "system.memory.usage", "updown", "By", "The node's memory, `used` and `free`.", ("system.memory.state",)
)
FILESYSTEM_USAGE = Metric(
    "system.filesystem.usage",
    "updown",
    "By",
    "Space `used` and `free` where the job works and in shared memory.",
    ("system.filesystem.mountpoint", "system.filesystem.state"),
)
DISK_IO = Metric("system.disk.io", "counter", "By", "Disk `read` and `write`.", ("disk.io.direction",))
NETWORK_IO = Metric(
    "system.network.io", "counter", "By", "Network `receive` and `transmit`.", ("network.io.direction",)
)
PROCESS_CPU = Metric("process.cpu.time", "counter", "s", "CPU time of a rank's process.")
PROCESS_MEMORY = Metric("process.memory.usage", "updown", "By", "Resident memory of a rank's process.")

_GPU = ("hw.id", "hw.name", "hw.model", "hw.type")
GPU_UTILIZATION = Metric("hw.gpu.utilization", "gauge", "1", "Share of time in which a kernel ran.", _GPU)
GPU_MEMORY_USAGE = Metric("hw.gpu.memory.usage", "updown", "By", "GPU memory in use.", _GPU)
GPU_MEMORY_LIMIT = Metric("hw.gpu.memory.limit", "updown", "By", "Size of the GPU's memory.", _GPU)
GPU_POWER = Metric("hw.power", "gauge", "W", "Power that the GPU draws.", _GPU)
GPU_TEMPERATURE = Metric("hw.temperature", "gauge", "Cel", "Temperature of the GPU's die.", _GPU)
GPU_ERRORS = Metric(
    "hw.errors",
    "counter",
    "{error}",
    "GPU errors: ECC `corrected` and `uncorrected` since the driver loaded, `xid` since the job began.",
    (*_GPU, "error.type"),
)
GPU_THROTTLED = Metric(
    "rankwatch.gpu.throttled",
    "gauge",
    "",
    "1 while the clocks are held down for `power_cap`, `thermal`, `power_brake` or `slowdown`, else 0.",
    (*_GPU, "reason"),
)
