"""Reads, through NVML, the GPUs that this run's ranks train on. A node without the driver has none."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from ctypes import c_void_p, cast
from typing import Any

import pynvml as nvml

from rankwatch.schema import hardware
from rankwatch.schema.catalogue import Metric
from rankwatch.schema.hardware import GpuHealth, GpuUnwatched, RankGpu
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.records import RankInfo, Record, Source
from rankwatch_agent.node.watcher import WatchContext, Watcher
from rankwatch_agent.otlp.counters import reading

_THROTTLES = {
    "power_cap": nvml.nvmlClocksThrottleReasonSwPowerCap,
    "thermal": nvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | nvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    "power_brake": nvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
    "slowdown": nvml.nvmlClocksThrottleReasonHwSlowdown,
}
_MAX_EVENTS = 256
_READING_S = 10.0


class _Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = nvml.nvmlDeviceGetUUID(self.handle)
        self.model: str = nvml.nvmlDeviceGetName(self.handle)
        self.is_lost = False

    def ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """None for what this GPU or driver does not report."""
        try:
            return query(self.handle, *arguments)
        except nvml.NVMLError as error:
            self.is_lost |= error.value == nvml.NVML_ERROR_GPU_IS_LOST
            return None

    def ask_any(self, names: tuple[str, ...], *arguments: Any) -> Any:
        """For a query that NVML has renamed: the binding or the driver may know either name alone."""
        answers = (self.ask(getattr(nvml, name), *arguments) for name in names if hasattr(nvml, name))
        return next((answer for answer in answers if answer is not None), None)


class Gpus(Watcher):
    wants = (RankInfo, RankGpu, RankEnd)
    # An XID must be known before the crash that it causes is judged.
    period_s = 0.5

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._gpus: list[_Gpu] = []
        self._events: Any = None
        self._pids: dict[int, Source] = {}
        self._reported_uuids: dict[Source, str] = {}
        self._ranks: dict[str, Source] = {}
        self._xid_totals: Counter[str] = Counter()
        self._first: list[tuple[Source, Record]] = []
        self._read_due_s = 0.0
        self._why_closed = ""
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            self._why_closed = f"NVML did not start ({error})"
            return
        with contextlib.suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                # A scheduler hides the GPUs of other jobs.
                with contextlib.suppress(nvml.NVMLError):
                    self._gpus.append(_Gpu(index))
            self._events = nvml.nvmlEventSetCreate()
            for gpu in self._gpus:
                gpu.ask(nvml.nvmlDeviceRegisterEvents, nvml.nvmlEventTypeXidCriticalError, self._events)

    def observe(self, source: Source, record: RankInfo | RankGpu | RankEnd) -> None:
        if isinstance(record, RankEnd):
            self._read_due_s = 0.0
        elif isinstance(record, RankGpu):
            uuid = self._reported_uuids[source] = self._whole_gpu(record.uuid)
            if all(gpu.uuid != uuid for gpu in self._gpus):
                self._first.append((source, GpuUnwatched(self._why_closed or f"NVML does not list {uuid}")))
        else:
            self._pids[record.pid] = source
        # Errors count as new from the first reading on, so that one is not put off until the next poll.
        for gpu in self._tie():
            self._first += ((self._ranks[gpu.uuid], found) for found in self._read(gpu, []))

    def poll(self) -> Iterator[tuple[Source, Record]]:
        yield from self._first
        self._first = []
        xids = self._new_xids()
        if not xids and time.monotonic() < self._read_due_s:
            return
        self._read_due_s = time.monotonic() + _READING_S
        self._tie()
        for gpu in self._gpus:
            if source := self._ranks.get(gpu.uuid):
                yield from ((source, record) for record in self._read(gpu, xids[_address(gpu.handle)]))

    def finish(self) -> Iterator[tuple[Source, Record]]:
        self._read_due_s = 0.0
        yield from self.poll()
        with contextlib.suppress(nvml.NVMLError):
            if self._events:
                nvml.nvmlEventSetFree(self._events)
            if not self._why_closed:
                nvml.nvmlShutdown()

    def _whole_gpu(self, uuid: str) -> str:
        """The GPU that a MIG device is a part of, since errors are counted there."""
        if self._gpus and all(gpu.uuid != uuid for gpu in self._gpus):
            with contextlib.suppress(nvml.NVMLError):
                part = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid.removeprefix('GPU-')}")
                return nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))
        return uuid

    def _tie(self) -> list[_Gpu]:
        """Returns the GPUs that have just been given a rank. A rank's own word goes before the driver's
        list of processes, which has it on every GPU where it made a context."""
        untied = [gpu for gpu in self._gpus if gpu.uuid not in self._ranks]
        for gpu in untied:
            for process in gpu.ask(nvml.nvmlDeviceGetComputeRunningProcesses_v3) or ():
                if (source := self._pids.get(process.pid)) and source not in self._reported_uuids:
                    self._ranks.setdefault(gpu.uuid, source)
        self._ranks.update({uuid: source for source, uuid in self._reported_uuids.items()})
        return [gpu for gpu in untied if gpu.uuid in self._ranks]

    def _new_xids(self) -> dict[int | None, list[int]]:
        xids = defaultdict(list)
        # With no event left, the call raises a timeout.
        with contextlib.suppress(nvml.NVMLError):
            for _ in range(_MAX_EVENTS if self._events else 0):
                event = nvml.nvmlEventSetWait(self._events, 0)
                xids[_address(event.device)].append(event.eventData)
        return xids

    def _read(self, gpu: _Gpu, xids: list[int]) -> Iterator[Record]:
        self._xid_totals[gpu.uuid] += len(xids)
        use, memory = gpu.ask(nvml.nvmlDeviceGetUtilizationRates), gpu.ask(nvml.nvmlDeviceGetMemoryInfo)
        milliwatts = gpu.ask(nvml.nvmlDeviceGetPowerUsage)
        celsius = gpu.ask_any(
            ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"), nvml.NVML_TEMPERATURE_GPU
        )
        corrected, uncorrected = (
            gpu.ask(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
            for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        reasons = gpu.ask_any(
            ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
        )
        # Rows remapped for corrected errors and for uncorrected ones; one is pending; one has failed.
        rows = gpu.ask(nvml.nvmlDeviceGetRemappedRows)
        throttled = (
            {} if reasons is None else {name: bool(reasons & mask) for name, mask in _THROTTLES.items()}
        )
        values: list[tuple[Metric, float | None, tuple[str, ...]]] = [
            (hardware.GPU_UTILIZATION, use and use.gpu / 100, ()),
            (hardware.GPU_MEMORY_USAGE, memory and memory.used, ()),
            (hardware.GPU_MEMORY_LIMIT, memory and memory.total, ()),
            (hardware.GPU_POWER, milliwatts and milliwatts / 1000, ()),
            (hardware.GPU_TEMPERATURE, celsius, ()),
            (hardware.GPU_ERRORS, corrected, ("corrected",)),
            (hardware.GPU_ERRORS, uncorrected, ("uncorrected",)),
            (hardware.GPU_ERRORS, self._xid_totals[gpu.uuid], ("xid",)),
            *((hardware.GPU_THROTTLED, float(is_on), (name,)) for name, is_on in throttled.items()),
        ]
        for metric, value, labels in values:
            if value is not None:
                yield reading(metric, value, gpu.uuid, f"GPU {gpu.index}", gpu.model, "gpu", *labels)
        yield GpuHealth(
            uuid=gpu.uuid,
            index=gpu.index,
            model=gpu.model,
            corrected_errors=corrected,
            uncorrected_errors=uncorrected,
            remapped_rows=rows and rows[0] + rows[1],
            remap_failed=bool(rows and rows[3]),
            throttles=[name for name, is_on in throttled.items() if is_on],
            xids=xids,
            lost=gpu.is_lost,
        )


def _address(handle: Any) -> int | None:
    return cast(handle, c_void_p).value
