"""A gradient norm or an element beyond a limit that the user has set."""

import math
from collections.abc import Iterator

import numpy as np

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import LOCAL_GRADIENT, Limits
from rankwatch.schema.monitors import (
    MODULE,
    MODULE_INPUT,
    MODULE_OUTPUT,
    PARAMETER_AFTER,
    PARAMETER_BEFORE,
    SCOPES,
    WEIGHT_GRAD,
)
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica

_LIMITED_SCOPES = {
    *(WEIGHT_BEFORE, GRADIENT, LOCAL_GRADIENT, PARAMETER_BEFORE, PARAMETER_AFTER),
    *SCOPES[MODULE],
    *SCOPES[WEIGHT_GRAD],
}
# Attention masks are filled with the lowest number of float16, bfloat16 or float32.
_MASK_VALUES = (-65504.0, -(2 - 2**-7) * 2.0**127, -(2 - 2**-23) * 2.0**127)
# Staying beyond a limit is one incident.
_QUIET_STEPS = 100


class AbsoluteLimits(Detector):
    wants = (Limits, StepRecord, TensorTable)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._limits: dict[int | None, Limits] = {}
        self._last_beyond: dict[str, int] = {}

    def observe(self, source: Source, record: Limits | StepRecord | TensorTable) -> Iterator[Finding]:
        rank = source.rank
        if isinstance(record, Limits):
            self._limits[rank] = record
        elif not (limits := self._limits.get(rank)):
            return
        elif isinstance(record, StepRecord):
            norm = 0.0 if record.skipped else record.gradient_norm or 0.0
            if (
                limits.gradient_norm
                and limits.gradient_norm < norm < math.inf
                and is_first_replica(self.job, rank)
            ):
                what = f"the gradient norm is {norm:.3g}"
                yield from self._beyond(
                    "gradient_norm_limit", limits.gradient_norm, norm, rank, record.step, what
                )
        elif limits.magnitude and record.scope in _LIMITED_SCOPES:
            yield from self._magnitudes(rank, record, limits.magnitude)

    def _magnitudes(self, rank: int | None, table: TensorTable, limit: float) -> Iterator[Finding]:
        lowest = table.stats["min"]
        if table.scope in (MODULE_INPUT, MODULE_OUTPUT):
            lowest = np.where(np.isin(lowest, _MASK_VALUES), 0.0, lowest)
        largest = np.fmax(table.stats["max"], -lowest)
        for row in np.flatnonzero(largest > limit):
            tensor = self.job.tensor(rank, int(table.ids[row]))
            # Integers are token ids, positions or codes.
            if tensor and "int" not in tensor.dtype:
                value = float(largest[row])
                what = f"{tensor.name} ({table.scope}) reaches {value:.3g}"
                yield from self._beyond("magnitude_limit", limit, value, rank, table.step, what, tensor.name)
                return

    def _beyond(
        self,
        setting: str,
        limit: float,
        value: float,
        rank: int | None,
        step: int,
        what: str,
        tensor: str | None = None,
    ) -> Iterator[Finding]:
        since = step - self._last_beyond.get(setting, -math.inf)
        self._last_beyond[setting] = step
        if since > max(_QUIET_STEPS, 2 * self.job.longest_interval()):
            what += f"; your {setting} is {limit:g}."
            evidence = {"setting": setting, "limit": limit, "value": value}
            yield self.finding("spike", "warning", [rank], step, what, evidence, tensor)
