"""One rank's own gradient, far above both its history and its peers'."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import LocalGradientNorm
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.by_step import ByStep
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import by_stage
from rankwatch_agent.detect.samples import samples_of

FACTOR = 30.0
# Late in training, a batch with one hard example can be far above the median without being unusual.
_ABOVE_OWN_LARGEST = 3.0
_HISTORY = 64
_QUIET_STEPS = 100


class _Norm(NamedTuple):
    value: float
    largest_tensor: str | None


class _Series:
    def __init__(self, wording: str, least_history: int) -> None:
        self.wording = wording
        self.least_history = least_history
        self.steps: ByStep[_Norm] = ByStep()
        self.history: dict[int | None, deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self.largest: dict[int | None, float] = defaultdict(float)


class GradientOutlier(Detector):
    wants = (StepRecord, LocalGradientNorm)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checked = _Series("its gradient", least_history=4)
        self._every_step = _Series("the gradient of its first layers", least_history=8)
        self._reported_at: dict[int | None, int] = {}
        # Those that tell of their samples, until their step is judged.
        self._records: dict[tuple[int, int | None], StepRecord] = {}

    def observe(self, source: Source, record: StepRecord | LocalGradientNorm) -> tuple[()]:
        if isinstance(record, StepRecord) and record.micro_batches:
            self._records[record.step, source.rank] = record
        if isinstance(record, LocalGradientNorm):
            self._checked.steps.add(record.step, source.rank, _Norm(record.norm, record.largest))
        elif self.job.world_size > 1 and record.local_gradient_norm is not None and not record.skipped:
            self._every_step.steps.add(record.step, source.rank, _Norm(record.local_gradient_norm, None))
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for series in (self._checked, self._every_step):
            for due, norms in series.steps.take(step):
                norms = {rank: norm for rank, norm in norms.items() if 0 < norm.value < math.inf}
                for stage in by_stage(self.job, norms):
                    yield from self._judge(series, due, {rank: norms[rank] for rank in stage})
        self._records = {key: record for key, record in self._records.items() if key[0] > step}

    def _judge(self, series: _Series, step: int, norms: dict[int | None, _Norm]) -> Iterator[Finding]:
        # The lower median is never the outlier's own, even between two ranks.
        peers = statistics.median_low(norm.value for norm in norms.values())
        for rank, norm in norms.items():
            history = series.history[rank]
            is_outlier = (
                norm.value >= FACTOR * peers
                and len(history) >= series.least_history
                and norm.value >= FACTOR * statistics.median(history)
                and norm.value >= _ABOVE_OWN_LARGEST * series.largest[rank]
            )
            if is_outlier and step - self._reported_at.get(rank, -math.inf) > _QUIET_STEPS:
                self._reported_at[rank] = step
                yield self._finding(series, step, rank, norm, peers)
            if not is_outlier:
                series.largest[rank] = max(series.largest[rank], norm.value)
            history.append(norm.value)

    def _finding(self, series: _Series, step: int, rank: int | None, norm: _Norm, peers: float) -> Finding:
        own = statistics.median(series.history[rank])
        where = f", most of all in {norm.largest_tensor}" if norm.largest_tensor else ""
        record = self._records.get((step, rank))
        samples = samples_of({rank: record} if record else {})
        advice = samples.sentence or " Look at that rank's batch for this step."
        what = (
            f"before the reduction {series.wording} is {norm.value / peers:.3g} times its peers' and "
            f"{norm.value / own:.3g} times its usual{where}.{advice}"
        )
        evidence = {"norm": norm.value, "peers": peers, "usual": own, **samples.evidence}
        return self.finding("gradient_outlier", "warning", [rank], step, what, evidence, norm.largest_tensor)
