"""A run's vital signs over its latest steps: throughput, memory, and what the job has logged."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from statistics import fmean

import msgspec

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import RankInfo, Record, Source, Span
from rankwatch.schema.steps import DATA, EVALUATION_SPAN, PHASES, UNATTRIBUTED, StepRecord
from rankwatch.schema.vitals import Capacity, FlopEstimate
from rankwatch_agent.detect.memory_trend import amount
from rankwatch_agent.detect.pace import ASIDES, busiest_line, spelt
from rankwatch_agent.store.run_folder import Run

_RECENT_STEPS = 20
_MAX_LOGGED, _MAX_SHOWN = 256, 12
# Ranks along these axes work on the same samples.
_SAME_SAMPLES = ("tensor", "pipeline", "context")


class Vitals(msgspec.Struct):
    """Rates are of the whole job, without steps that evaluate, save or compile. None: not known."""

    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    utilization: float | None = None
    # The most on any rank.
    host_bytes: int | None = None
    device_bytes: int | None = None
    learning_rate: float | None = None
    # A step's shares, by phase and `unattributed`, and the line that takes most of the latter.
    phases: dict[str, float] = {}
    unattributed_line: str | None = None
    # The latest value of each.
    logged: dict[str, float] = {}


class _Rank:
    def __init__(self) -> None:
        self.info: RankInfo | None = None
        self.capacity = Capacity()
        self.estimate = FlopEstimate()
        self.steps: deque[tuple[StepRecord, float | None]] = deque(maxlen=_RECENT_STEPS)
        self.profiles: deque[StackSamples] = deque(maxlen=2)
        self.host_bytes = self.device_bytes = 0

    def ordinary(self) -> list[tuple[StepRecord, float | None]]:
        steps = [each for each in self.steps if each[0].duration_s > 0]
        return [each for each in steps if each[0].seconds.keys().isdisjoint(ASIDES)] or steps

    def rate(
        self, amount_of: Callable[[StepRecord, float | None], float | None], alike: tuple[str, ...] = ()
    ) -> float:
        counted = [(done, each[0].duration_s) for each in self.ordinary() if (done := amount_of(*each))]
        copies = math.prod(
            axis.size for name, axis in (self.info.mesh if self.info else {}).items() if name in alike
        )
        return (
            sum(done for done, _ in counted) / sum(seconds for _, seconds in counted) / copies
            if counted
            else 0.0
        )


class VitalsReader:
    """Takes a run's records in any order of ranks, and tells of its last attempt."""

    wants = (RankInfo, StepRecord, StepFlops, Capacity, StackSamples, Span)

    def __init__(self) -> None:
        self._attempt = 0
        self._ranks: dict[int | None, _Rank] = defaultdict(_Rank)
        self._logged: dict[str, float] = {}
        self._learning_rate: float | None = None

    def add(self, source: Source, record: Record) -> None:
        if source.attempt < self._attempt or not isinstance(record, self.wants):
            return
        if source.attempt > self._attempt:
            self._attempt = source.attempt
            self._ranks.clear()
        rank = self._ranks[source.rank]
        if isinstance(record, StepRecord):
            rank.steps.append((record, rank.estimate.of(record)))
            rank.host_bytes = record.host_bytes or rank.host_bytes
            rank.device_bytes = record.device_bytes or rank.device_bytes
            if record.learning_rate is not None and math.isfinite(record.learning_rate):
                self._learning_rate = record.learning_rate
            self._log(record.logged)
        elif isinstance(record, StepFlops):
            rank.estimate.add(record)
        elif isinstance(record, Capacity):
            rank.capacity = record
        elif isinstance(record, StackSamples):
            rank.profiles.append(record)
        elif isinstance(record, RankInfo):
            rank.info = record
        elif isinstance(record, Span) and record.name == EVALUATION_SPAN:
            # The last evaluation has no step left to carry its numbers.
            self._log({name: value for name, value in record.attributes.items() if isinstance(value, float)})

    def _log(self, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            if math.isfinite(value) and (name in self._logged or len(self._logged) < _MAX_LOGGED):
                self._logged[name] = value

    def result(self) -> Vitals | None:
        ranks = [rank for rank in self._ranks.values() if rank.ordinary()]
        if not ranks:
            return None
        flops = [rank.rate(lambda _, flops: flops) for rank in ranks]
        peaks = [rank.capacity.peak_flops or 0.0 for rank in ranks]
        steps = [record for rank in ranks for record, _ in rank.ordinary()]
        step_s = fmean(each.duration_s for each in steps)
        shares = {phase: fmean(each.seconds.get(phase, 0.0) for each in steps) / step_s for phase in PHASES}
        shares[UNATTRIBUTED] = fmean(each.unattributed_s for each in steps) / step_s
        line = busiest_line((each for rank in ranks for each in rank.profiles), UNATTRIBUTED)
        # Samples between the phases also fall before the forward pass, which may count as input.
        is_the_gap = line and shares[UNATTRIBUTED] / 2 <= line[2] and shares[UNATTRIBUTED] > shares[DATA]
        return Vitals(
            samples_per_second=sum(rank.rate(lambda step, _: step.samples, _SAME_SAMPLES) for rank in ranks)
            or None,
            tokens_per_second=_tokens_per_second(ranks) or None,
            flops_per_second=sum(flops) or None,
            utilization=sum(flops) / sum(peaks) if all(peaks) and all(flops) else None,
            host_bytes=max(rank.host_bytes for rank in ranks) or None,
            device_bytes=max(rank.device_bytes for rank in ranks) or None,
            learning_rate=self._learning_rate,
            phases={phase: share for phase, share in shares.items() if share},
            unattributed_line=spelt(line[0]) if line and is_the_gap else None,
            logged=dict(self._logged),
        )


def _tokens_per_second(ranks: list[_Rank]) -> float:
    """Of a pipeline, only the first stage is given tokens. Each rank of a context group has a part."""
    return sum(rank.rate(lambda step, _: step.tokens, ("tensor",)) for rank in ranks)


def vitals(run: Run) -> Vitals | None:
    """None when no step is stored."""
    reader = VitalsReader()
    for source, record in run.records(*VitalsReader.wants):
        reader.add(source, record)
    return reader.result()


def describe(signs: Vitals) -> list[tuple[str, str]]:
    """(label, text) of those that are known."""
    rates = [
        f"{rate:,.{0 if rate >= 100 else 1}f} {unit}/s"
        for rate, unit in ((signs.samples_per_second, "samples"), (signs.tokens_per_second, "tokens"))
        if rate
    ]
    if flops := signs.flops_per_second:
        prefix, scale = next(
            (each for each in (("P", 1e15), ("T", 1e12), ("G", 1e9)) if flops >= each[1]), ("M", 1e6)
        )
        rates.append(
            f"{flops / scale:.3g} {prefix}FLOP/s"
            + (f" ({signs.utilization:.0%} of peak)" if signs.utilization else "")
        )
    phases = ", ".join(f"{phase} {share:.0%}" for phase, share in signs.phases.items())
    memory = (("host", signs.host_bytes), ("device", signs.device_bytes))
    logged = [f"{name} {value:.4g}" for name, value in signs.logged.items()]
    lines = {
        "Throughput": ", ".join(rates),
        "A step": phases + (f" (most of it in {signs.unattributed_line})" if signs.unattributed_line else ""),
        "Memory": ", ".join(f"{place} {amount(used)}" for place, used in memory if used),
        "Learning rate": "" if signs.learning_rate is None else f"{signs.learning_rate:.3g}",
        "Logged": ", ".join(logged[:_MAX_SHOWN])
        + f" and {len(logged) - _MAX_SHOWN} more" * (len(logged) > _MAX_SHOWN),
    }
    return [(label, text) for label, text in lines.items() if text]
