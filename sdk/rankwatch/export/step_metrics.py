"""Folds a rank's steps into its job-level metrics."""

import math
from collections import defaultdict, deque

from rankwatch.export.variables import metrics_period_s
from rankwatch.schema import steps, vitals
from rankwatch.schema.catalogue import Metric
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import NOT_BY_STEP, STEPS_SEEN, Attribute, Coverage, RankExit, Reading, Record
from rankwatch.schema.steps import UNATTRIBUTED, StepRecord
from rankwatch.schema.vitals import Capacity, FlopEstimate

_MAX_SERIES = 512
_MAX_HELD_SAMPLES = 64


class StepMetrics:
    def __init__(self) -> None:
        self._values: dict[tuple[str, tuple[tuple[str, Attribute], ...]], float] = {}
        self._non_finite_steps = self._skipped_steps = 0
        self._finished = False
        self._new_steps = 0
        self._new_step_s = self._new_flops = 0.0
        self._estimate = FlopEstimate()
        self._peak_flops: float | None = None
        self._new_phase_s: dict[str, float] = defaultdict(float)
        self._period_ns = int((metrics_period_s() or 0) * 1e9)
        self._sampled_ns = self._dropped_records = 0
        # Taken between two exports, where OTEL_METRIC_EXPORT_INTERVAL is the shorter period.
        self._held: deque[list[Reading]] = deque(maxlen=_MAX_HELD_SAMPLES)

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._add_step(record)
            if self._period_ns and record.end_ns >= self._sampled_ns + self._period_ns:
                self._held.append(self.sample(record.end_ns))
        elif isinstance(record, Reading):
            self._keep(record.metric, record.value, record.attributes)
        elif isinstance(record, Coverage) and (seen := record.checked.get(STEPS_SEEN)):
            for check in record.checked.keys() - {STEPS_SEEN, *NOT_BY_STEP}:
                self._set(steps.COVERAGE, min(record.checked[check] / seen, 1.0), check=check)
        elif isinstance(record, StepFlops):
            self._estimate.add(record)
        elif isinstance(record, Capacity):
            self._peak_flops = record.peak_flops
        elif isinstance(record, RankExit):
            self._finished = True

    def _add_step(self, record: StepRecord) -> None:
        self._new_steps += 1
        self._new_step_s += (record.end_ns - record.start_ns) / 1e9
        for phase, seconds in record.seconds.items():
            self._new_phase_s[phase] += seconds
        if unattributed_s := record.unattributed_s:
            self._new_phase_s[UNATTRIBUTED] += unattributed_s
        flops = self._estimate.of(record)
        self._new_flops += flops or 0.0
        for counter, more in (
            (vitals.SAMPLES, record.samples),
            (vitals.TOKENS, record.tokens),
            (vitals.FLOPS, flops),
        ):
            if more:
                self._values[counter.name, ()] = self._values.get((counter.name, ()), 0.0) + more
        if record.host_bytes or record.device_bytes:
            self._set(vitals.MEMORY, record.host_bytes, place="host")
            self._set(vitals.MEMORY, record.device_bytes, place="device")
        self._skipped_steps += record.skipped
        non_finite = record.non_finite_local_gradient or not math.isfinite(record.loss or 0)
        self._non_finite_steps += bool(non_finite and not record.skipped)
        for metric, value in (
            (steps.STEP, record.step),
            (steps.LAST_PROGRESS, record.end_ns / 1e9),
            (steps.LOSS, record.loss),
            (steps.LEARNING_RATE, record.learning_rate),
            (steps.GRADIENT_NORM, record.gradient_norm),
            (steps.LOSS_SCALE, record.loss_scale),
            (steps.CHECK_INTERVAL, record.interval),
        ):
            if value is not None and math.isfinite(value):
                self._values[metric.name, ()] = float(value)
        for name, value in record.logged.items():
            self._set(steps.LOGGED, value, name=name)

    def readings(self, time_ns: int, dropped_records: int) -> list[Reading]:
        """The samples that are due."""
        self._dropped_records = dropped_records
        if self._finished or time_ns >= self._sampled_ns + self._period_ns:
            self._held.append(self.sample(time_ns))
        readings = [reading for sample in self._held for reading in sample]
        self._held.clear()
        return readings

    def sample(self, time_ns: int) -> list[Reading]:
        """Every series, with durations as means over the steps since the last sample."""
        # Prometheus refuses a whole request over two values of a series in one millisecond.
        time_ns = self._sampled_ns = max(time_ns, self._sampled_ns + 1_000_000)
        if self._new_steps:
            self._set(steps.STEP_DURATION, self._new_step_s / self._new_steps)
            for phase, seconds in self._new_phase_s.items():
                self._set(steps.PHASE_DURATION, seconds / self._new_steps, phase=phase)
            if self._peak_flops and self._new_flops and self._new_step_s:
                self._set(vitals.UTILIZATION, self._new_flops / self._new_step_s / self._peak_flops)
            self._new_steps, self._new_step_s, self._new_flops = 0, 0.0, 0.0
            # A phase that does not come again reads zero, and not its last mean.
            self._new_phase_s = defaultdict(float, dict.fromkeys(self._new_phase_s, 0.0))
        self._set(steps.NON_FINITE_STEPS, self._non_finite_steps)
        self._set(steps.SKIPPED_STEPS, self._skipped_steps)
        self._set(steps.DROPPED_RECORDS, self._dropped_records)
        self._set(steps.FINISHED, self._finished)
        return [
            Reading(metric=metric, value=value, time_ns=time_ns, attributes=dict(attributes))
            for (metric, attributes), value in self._values.items()
        ]

    def _set(self, metric: Metric, value: float | None, **attributes: Attribute) -> None:
        if value is not None:
            self._keep(metric.name, value, attributes)

    def _keep(self, metric: str, value: float, attributes: dict[str, Attribute]) -> None:
        series = (metric, tuple(attributes.items()))
        if math.isfinite(value) and (
            not attributes or series in self._values or len(self._values) < _MAX_SERIES
        ):
            self._values[series] = float(value)
