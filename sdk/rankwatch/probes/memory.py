"""A rank's resident memory between steps, and the limits that it runs against."""

import contextlib
import functools
import os
import resource

import msgspec

from rankwatch.schema.steps import StepRecord
from rankwatch.schema.vitals import Capacity
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.causes import PEAK_TFLOPS

_PAGE_BYTES = resource.getpagesize()


class RankCapacity:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        tflops = recorder.settings[PEAK_TFLOPS]
        self._known = Capacity()
        self._update(peak_flops=tflops and tflops * 1e12)

    def note_device(self, total_bytes: int, peak_flops: float | None) -> None:
        self._update(device_bytes=total_bytes, peak_flops=self._known.peak_flops or peak_flops)

    def note_host(self, most_bytes: int) -> None:
        if abs(most_bytes - (self._known.host_bytes or 0)) > most_bytes // 20:
            self._update(host_bytes=most_bytes)

    def _update(self, **fields: float | None) -> None:
        known, self._known = self._known, msgspec.structs.replace(self._known, **fields)
        if self._known != known:
            self._recorder.emit(self._known, "capacity")


@functools.cache
def capacity(recorder: Recorder) -> RankCapacity:
    return RankCapacity(recorder)


class HostMemory:
    def __init__(self, recorder: Recorder) -> None:
        self._capacity = capacity(recorder)
        self._statm: int | None = None
        with contextlib.suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def add_to(self, step: Step) -> None:
        if self._statm is not None:
            step.defer(None, functools.partial(self._complete, os.pread(self._statm, 64, 0)))

    def _complete(self, statm: bytes, record: StepRecord) -> None:
        mapped, resident = (int(pages) * _PAGE_BYTES for pages in statm.split()[:2])
        record.host_bytes = resident
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            self._capacity.note_host(resident + max(limit - mapped, 0))
