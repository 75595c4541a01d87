"""Host or device memory that grows with every step, and when it will run out."""

import math
from collections.abc import Iterator

import msgspec

from rankwatch.schema.findings import GRAVITY, Finding, Severity
from rankwatch.schema.hardware import Headroom
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.vitals import Capacity
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, in_order
from rankwatch_agent.detect.memory_trend import DEVICE, HOST, Growth, MemoryTrends, amount

# A cache that is filling looks like a leak, so growth gets this long to level off, if there is time.
STEPS, SECONDS = 200, 60.0
_STEPS_AT_THE_END, _STEPS_IF_URGENT, _URGENT = 100, 20, 2.0
# Further off than either of these, exhaustion is info.
_NEAR_S, _NEAR_TIMES_AS_LONG = 24 * 3600.0, 200.0
_READINGS_PER_VERDICT = 8
_ADVICE = "Look for a list or cache that keeps something from every step, such as a loss without .item()."


class MemoryGrowth(Detector):
    wants = (StepRecord, Headroom, Capacity)
    compares_ranks = True
    spans_trainings = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._trends = MemoryTrends()
        self._nodes: dict[int | None, str] = {}
        self._capacity: dict[int | None, Capacity] = {}
        # Node -> its free bytes and what its ranks then held.
        self._free: dict[str, tuple[int, dict[int | None, int]]] = {}
        self._resident: dict[str, dict[int | None, int]] = {}
        self._due: set[tuple[int | None, str]] = set()
        self._reported: dict[str, Severity] = {}

    def observe(self, source: Source, record: StepRecord | Headroom | Capacity) -> tuple[()]:
        if isinstance(record, StepRecord):
            for place in self._trends.add(source.rank, record):
                self._nodes[source.rank] = source.node
                count = self._trends.series[source.rank, place].count
                if count < 4 * _READINGS_PER_VERDICT or not count % _READINGS_PER_VERDICT:
                    self._due.add((source.rank, place))
                if place == HOST and record.host_bytes:
                    self._resident.setdefault(source.node, {})[source.rank] = record.host_bytes
                    self._free.get(source.node, (0, {}))[1].setdefault(source.rank, record.host_bytes)
        elif isinstance(record, Capacity):
            self._capacity[source.rank] = record
        elif record.resource == "memory":
            self._free[source.node] = record.free_bytes, dict(self._resident.get(source.node, {}))
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        due, self._due = self._due, set()
        for place in (HOST, DEVICE):
            series = (self._trends.series[key] for key in due if key[1] == place)
            if self._reported.get(place) != "warning" and any(each.growth() for each in series):
                yield from self._judge(place, is_over=False)

    def finish(self) -> Iterator[Finding]:
        # The finding of a rank that ran out of memory tells of the growth itself.
        if self.job.gone <= self.job.exited:
            for place in (HOST, DEVICE):
                yield from self._judge(place, is_over=True)

    def _judge(self, place: str, is_over: bool) -> Iterator[Finding]:
        growing = {
            rank: growth
            for (rank, where), series in self._trends.series.items()
            if where == place and (growth := series.growth())
        }
        if not growing:
            return
        left = self._steps_left(place, growing)
        rank = min(growing, key=lambda each: (left[each], -growing[each].bytes_per_step))
        growth, steps_left = growing[rank], left[rank]
        is_urgent = growth.steps >= _STEPS_IF_URGENT and steps_left <= _URGENT * growth.steps
        has_lasted = growth.steps >= (_STEPS_AT_THE_END if is_over else STEPS)
        if not (is_urgent or (has_lasted and (is_over or growth.seconds >= SECONDS))):
            return
        is_near = steps_left / growth.steps <= min(_NEAR_TIMES_AS_LONG, _NEAR_S / max(growth.seconds, 1e-9))
        severity: Severity = "warning" if is_near or is_urgent else "info"
        if place in self._reported and GRAVITY[severity] <= GRAVITY[self._reported[place]]:
            return
        self._reported[place] = severity
        runs_out = None if math.isinf(steps_left) else int(float(f"{growth.step + steps_left:.3g}"))
        outlook = "" if runs_out is None else f"; it runs out near step {max(runs_out, growth.step):,}"
        what = f"{place} memory has grown by {growth}, to {amount(growth.used)}{outlook}. {_ADVICE}"
        evidence = {
            "rule": place,
            "bytes_per_step": growth.bytes_per_step,
            "steps": growth.steps,
            "used_bytes": growth.used,
            "runs_out_near_step": runs_out,
        }
        found = self.finding("memory_growth", severity, in_order(growing), growth.step, what, evidence)
        yield msgspec.structs.replace(found, id=place)

    def _steps_left(self, place: str, growing: dict[int | None, Growth]) -> dict[int | None, float]:
        """A node's ranks share its memory."""
        rates: dict[str, float] = {}
        for rank, growth in growing.items():
            rates[self._nodes[rank]] = rates.get(self._nodes[rank], 0.0) + growth.bytes_per_step
        left = {}
        for rank, growth in growing.items():
            own, node = self._capacity.get(rank, Capacity()), self._nodes[rank]
            limit = own.host_bytes if place == HOST else own.device_bytes
            steps = (limit - growth.used) / growth.bytes_per_step if limit else math.inf
            if place == HOST and node in self._free:
                free, held = self._free[node]
                taken = sum(used - held.get(each, used) for each, used in self._resident[node].items())
                steps = min(steps, (free - taken) / rates[node])
            left[rank] = max(steps, 0.0)
        return left
