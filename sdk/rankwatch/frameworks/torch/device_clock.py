"""Times a step by the GPU's clock.

The host runs ahead of a GPU, so its clock shows where the loop waited for results, not where the work was.
Events are recorded on the training thread and read on the export thread, once the device has passed them.
"""

import functools
import time
from collections import deque
from typing import Any, NamedTuple

from rankwatch.schema.liveness import DevicePlace
from rankwatch.schema.steps import BACKWARD, DATA, StepRecord
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors.device import (
    DeviceLost,
    all_done,
    capturing,
    has_passed,
    is_device_error,
    record_event,
    seconds_between,
)

# A step of more phases than this keeps the host's times.
_MAX_PHASES = 2048
# More than a host can be ahead by: the driver queues about a thousand launches.
_KEPT_EVENTS = 1024


class _Phase(NamedTuple):
    name: str
    host_end_ns: int
    begin: Any
    end: Any


class _StepEvents:
    def __init__(self, start: Any, phases: list[_Phase]) -> None:
        self.start = start
        self.phases = phases
        self.local_gradient: Any = None
        self.end: Any = None
        self.sealed = False
        # False once an event is missing: the step then keeps the host's times.
        self.whole = start is not None

    def _events(self) -> list[Any]:
        inner = [event for phase in self.phases for event in (phase.begin, phase.end)]
        return [*inner, self.local_gradient or self.end, self.end]

    def ready(self) -> bool:
        # They may be on several streams, so the last does not speak for the others.
        return self.sealed and (not self.whole or all_done([self.start, *self._events()]))

    def complete(self, record: StepRecord) -> None:
        if not self.whole:
            return
        *inner, local_s, step_s = (max(each, 0.0) for each in seconds_between(self.start, self._events()))
        spans = [
            (phase.name, begin_s, max(begin_s, end_s))
            for phase, begin_s, end_s in zip(self.phases, inner[::2], inner[1::2], strict=True)
        ]
        if spans and DATA in record.seconds and all(name != DATA for name, _, _ in spans):
            spans.insert(0, (DATA, 0.0, spans[0][1]))
        record.seconds.update(dict.fromkeys((name for name, _, _ in spans), 0.0))
        for name, begin_s, end_s in spans:
            record.seconds[name] += end_s - begin_s
        record.phases = [
            (name, round(begin_s * 1e9), round(end_s * 1e9))
            for name, begin_s, end_s in spans[: len(record.phases)]
        ]
        record.end_ns = record.start_ns + round(step_s * 1e9)
        if self.local_gradient is not None:
            record.local_seconds = local_s


class DeviceClock(Probe):
    """Becomes one of the session's probes only when it is given a device, so it costs a CPU job nothing."""

    name = "device time"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.device: Any = None
        self._step = _StepEvents(None, [])
        self._begun: dict[str, Any] = {}
        self._latest: Any = None
        # Each event with its step, its index in that, and the phase that follows it.
        self._trail: deque[tuple[Any, int, int, str]] = deque(maxlen=_KEPT_EVENTS)
        self._index = 0

    def follow(self, device: Any) -> None:
        self.device = device
        # Its figures replace the host's, so they are filled in last.
        self.recorder.add_probe("last", self)
        self.recorder.overlap_with(self._is_busy)
        self.recorder.runtime.follow_device(self.place)

    def place(self) -> DevicePlace | None:
        """How far the device has come. On the export thread."""
        try:
            for behind, (event, step, index, phase) in enumerate(reversed(self._trail.copy())):
                if has_passed(event):
                    return DevicePlace(step, index, phase, is_busy=behind > 0)
        except DeviceLost:
            pass
        return None

    def _record(self, phase: str = "") -> Any:
        if not capturing() and len(self._step.phases) < _MAX_PHASES:
            try:
                self._latest = record_event(self.device, timed=True)
            except RuntimeError as error:
                if not is_device_error(error):
                    raise
            else:
                self._index += 1
                self._trail.append((self._latest, self.recorder.step.number, self._index, phase))
                return self._latest
        self._step.whole = False
        return None

    def _is_busy(self) -> bool:
        """Whether the device has yet to reach the last event, so that it cannot have waited for the host."""
        try:
            return self._latest is not None and not capturing() and not self._latest.query()
        except RuntimeError:
            # The job meets a device's error by itself, in its own time.
            return False

    def note_local_gradient(self) -> None:
        self._step.local_gradient = self._record(BACKWARD)

    def phase_begin(self, name: str) -> None:
        self._begun[name] = self._record(name)

    def phase_end(self, name: str) -> None:
        begin, end = self._begun.pop(name, None), self._record()
        if begin is None or end is None:
            self._step.whole = False
        else:
            self._step.phases.append(_Phase(name, time.time_ns(), begin, end))

    def step_end(self, step: Step) -> None:
        events, schedule, host_is_ahead = self._step, self.recorder.schedule, self._is_busy()

        def complete(record: StepRecord) -> None:
            events.complete(record)
            if events.whole:
                schedule.note_device_step((record.end_ns - record.start_ns) / 1e9, host_is_ahead)

        step.defer(events, complete)

    def step_begin(self, step: Step) -> None:
        """Only now is it known where the last step ended: that can be before its latest phases."""
        ended, self._index = self._step, 0
        try:
            kept = [phase for phase in ended.phases if phase.host_end_ns <= step.start_ns]
            self._step = _StepEvents(None, ended.phases[len(kept) :])
            ended.phases = kept
            ended.end = kept[-1].end if kept and self._step.phases else self._record()
            self._step.start, self._step.whole = ended.end, ended.end is not None
        finally:
            # The queue keeps its order, so a step that never became ready would hold up all later records.
            ended.whole &= ended.end is not None
            ended.sealed = True


@functools.cache
def device_clock(recorder: Recorder) -> DeviceClock:
    return DeviceClock(recorder)
