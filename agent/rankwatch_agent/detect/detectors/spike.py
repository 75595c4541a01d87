"""A loss or gradient norm that leaps out of its recent range."""

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.by_step import ByStep
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known
from rankwatch_agent.detect.samples import Samples, samples_of

WINDOW = 128
LEAST_HISTORY = 32
# A value that has not come back after this many readings has shifted for good.
LASTING = 20
_Z = 8.0
_MAD_TO_DEVIATION = 1.4826
# A short last batch is one odd step, so a mild rise must last this long to be a warning.
_SUSTAINED = 3
# A shift is a divergence when it lands this far above everything at the start of the run.
_ABOVE_START = 10.0
# What recurs, as at the end of each epoch, is reported again only if it doubles.
_REMEMBERED_READINGS = 10_000
# Under sparse rewards most steps have next to no gradient, and the others an ordinary one.
_IDLE_NORM, _ORDINARY_NORM = 0.01, 10.0
# A norm that has leapt this often within so many readings has a second level. A spike is far above that.
_HABIT_LEAPS, _HABIT_READINGS, _ABOVE_HABIT = 3, 2000, 10.0
# A loss that doubles must also gain this much. For a cross-entropy, it is one nat.
_DOUBLED, _GRAVE_LOSS_RISE = 2.0, 1.0
_LATEST = 16
# A policy's loss starts at zero, but for rounding.
_ZERO_LOSS = 1e-6


class _Quantity(NamedTuple):
    name: str
    # Times the median: where a spike begins, and where even a short one is a warning.
    least_ratio: float
    grave_ratio: float


_LOSS = _Quantity("loss", 1.2, 3.0)
_GRADIENT_NORM = _Quantity("gradient norm", 5.0, 20.0)


@dataclass
class _Excursion:
    step: int
    usual: float
    threshold: float
    # The ranks that account for it, if only a few do.
    ranks: list[int]
    values: list[float]
    samples: Samples | None = None
    # How many times as far its first step strays by chance, for a batch that is smaller than the one before.
    scatter: float = 1.0


class _Series:
    def __init__(self, quantity: _Quantity) -> None:
        self.quantity = quantity
        self.excursion: _Excursion | None = None
        self.highest_at_start = 0.0
        self._readings = 0
        self._logs: deque[float] = deque()
        self._sorted_logs: list[float] = []
        self._last_reported = (0, 0.0, False)
        # The reading and height of each rise to `least_ratio` times the median, spike or not.
        self._leaps: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._was_high = False

    def add(self, step: int, by_rank: dict[int | None, float]) -> _Excursion | None:
        """Returns an excursion that is over, or has turned out to last."""
        value = statistics.fmean(by_rank.values())
        self._readings += 1
        if self._readings <= LEAST_HISTORY:
            self.highest_at_start = max(self.highest_at_start, value)
        excursion = self.excursion = self.excursion or self._begin(step, value, by_rank)
        self._note_leap(value)
        if excursion and value >= excursion.threshold:
            excursion.values.append(value)
            if len(excursion.values) < LASTING:
                return None
            self._logs.clear()
            self._sorted_logs.clear()
        self.excursion = None
        self._remember(math.log(value))
        return excursion

    def is_habit(self, excursion: _Excursion) -> bool:
        began = self._readings - len(excursion.values)
        heights = [height for reading, height in self._leaps if began - _HABIT_READINGS < reading < began]
        return len(heights) >= _HABIT_LEAPS and max(excursion.values) < _ABOVE_HABIT * statistics.median(
            heights
        )

    def is_news(self, excursion: _Excursion, is_grave: bool) -> bool:
        ratio = max(excursion.values) / excursion.usual
        reading, last_ratio, was_grave = self._last_reported
        is_recent = self._readings - reading < _REMEMBERED_READINGS
        if is_recent and ratio < 2 * last_ratio and (was_grave or not is_grave):
            return False
        # A fault's leap must not hide every later spike.
        self._last_reported = self._readings, min(ratio, self.quantity.grave_ratio), is_grave
        return True

    def _note_leap(self, value: float) -> None:
        logs = self._sorted_logs
        is_high = bool(logs) and value >= self.quantity.least_ratio * math.exp(logs[len(logs) // 2])
        if is_high and not self._was_high:
            self._leaps.append((self._readings, value))
        self._was_high = is_high

    def _range_left(self, value: float) -> tuple[float, float] | None:
        """If `value` is a spike: the usual logarithm, and how far above that a spike begins."""
        median = self._sorted_logs[len(self._logs) // 2]
        least_rise = math.log(self.quantity.least_ratio)
        if math.log(value) - median >= least_rise:
            deviation = _MAD_TO_DEVIATION * statistics.median(abs(each - median) for each in self._logs)
            if math.log(value) - median >= (rise := max(_Z * deviation, least_rise)):
                return median, rise
        # While the loss falls, the window's spread is mostly that fall. The latest readings show the noise.
        if self.quantity is _LOSS and _has_doubled(math.exp(self._logs[-1]), value):
            latest = list(self._logs)[-_LATEST:]
            moves = [abs(after - before) for before, after in itertools.pairwise(self._logs)]
            rise = max(_Z * _MAD_TO_DEVIATION * statistics.median(moves) / math.sqrt(2), least_rise)
            if math.log(value) - max(latest) >= rise:
                return statistics.median(latest), rise
        return None

    def _begin(self, step: int, value: float, by_rank: dict[int | None, float]) -> _Excursion | None:
        if len(self._logs) < LEAST_HISTORY or not (left := self._range_left(value)):
            return None
        median, rise = left
        threshold = min(math.exp(median + rise), value)
        above = [rank for rank, own in by_rank.items() if own >= threshold]
        ranks = known(*above) if 2 * len(above) <= len(by_rank) or len(by_rank) == 1 else []
        return _Excursion(step, math.exp(median), threshold, ranks, [])

    def _remember(self, log: float) -> None:
        self._logs.append(log)
        bisect.insort(self._sorted_logs, log)
        if len(self._logs) > WINDOW:
            self._sorted_logs.remove(self._logs.popleft())


def _has_doubled(usual: float, peak: float) -> bool:
    return peak >= max(_DOUBLED * usual, usual + _GRAVE_LOSS_RISE)


class Spike(Detector):
    wants = (StepRecord,)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps: ByStep[StepRecord] = ByStep()
        self._loss, self._norm = _Series(_LOSS), _Series(_GRADIENT_NORM)
        # A loss that can be negative or starts at zero, as a policy's, has no scale to take ratios on.
        self._loss_is_positive = True
        self._is_first_loss = True
        self._batch_size = 0

    def observe(self, source: Source, record: StepRecord) -> tuple[()]:
        if not record.skipped:
            self._steps.add(record.step, source.rank, record)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for due, records in self._steps.take(step):
            losses = {rank: one.loss for rank, one in records.items() if one.loss is not None}
            norms = {
                rank: one.gradient_norm for rank, one in records.items() if one.gradient_norm is not None
            }
            self._loss_is_positive &= not any(loss < 0 for loss in losses.values())
            if losses and self._is_first_loss:
                self._is_first_loss = False
                self._loss_is_positive &= max(losses.values()) > _ZERO_LOSS
            earlier_size, self._batch_size = (
                self._batch_size,
                sum(one.samples or 0 for one in records.values()),
            )
            for series, values in (
                (self._loss, losses if self._loss_is_positive else {}),
                (self._norm, norms),
            ):
                if 0 < sum(values.values()) < math.inf and (excursion := series.add(due, values)):
                    yield from self._judge(series, excursion, came_back=len(excursion.values) < LASTING)
                if (begun := series.excursion) and begun.samples is None:
                    begun.samples = samples_of({rank: records[rank] for rank in begun.ranks} or records)
                    if 0 < 2 * self._batch_size <= earlier_size:
                        begun.scatter = math.sqrt(earlier_size / self._batch_size)

    def finish(self) -> Iterator[Finding]:
        for series in (self._loss, self._norm):
            if series.excursion:
                yield from self._judge(series, series.excursion, came_back=False)

    def _judge(self, series: _Series, excursion: _Excursion, came_back: bool) -> Iterator[Finding]:
        quantity, peak, length = series.quantity, max(excursion.values), len(excursion.values)
        if series is self._norm and series.is_habit(excursion):
            return
        samples = excursion.samples or samples_of({})
        if came_back:
            usual = excursion.usual * (excursion.scatter if length == 1 else 1)
            is_grave = length >= _SUSTAINED or peak >= quantity.grave_ratio * usual
            is_grave |= series is self._loss and _has_doubled(usual, peak)
            outcome = f"came back after {length} reading{'s' * (length > 1)}."
            outcome += samples.sentence or " Look at that step's data."
        elif is_grave := peak >= _ABOVE_START * series.highest_at_start:
            outcome = "has not come back. Check the learning rate, and resume from before that step."
        else:
            outcome = "stayed there, as it does when the data or the objective changes."
        may_be_reward = excursion.usual < _IDLE_NORM or not self._loss_is_positive
        if series is self._norm and may_be_reward and peak < _ORDINARY_NORM:
            is_grave, outcome = False, "is still of an ordinary size, as on a step with a rare reward."
        if not series.is_news(excursion, is_grave):
            return
        who = f"{self.job.describe(excursion.ranks)}, " if excursion.ranks else ""
        yield Finding(
            kind="spike",
            severity="warning" if is_grave else "info",
            step=excursion.step,
            ranks=excursion.ranks,
            message=(
                f"{who}step {excursion.step}, the {quantity.name} rose from {excursion.usual:.3g} "
                f"to {peak:.3g} and {outcome}"
            ),
            evidence={
                "quantity": quantity.name,
                "usual": excursion.usual,
                "peak": peak,
                "readings": length,
                "came_back": came_back,
                **samples.evidence,
            },
        )
