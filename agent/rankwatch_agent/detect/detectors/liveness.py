"""`hang` and `rank_failure`. They are judged together, since each can be how the other ends."""

import math
from collections.abc import Iterator
from typing import Any

from rankwatch.schema.findings import Finding
from rankwatch.schema.hardware import DeviceError
from rankwatch.schema.liveness import RankEnd, RankPause, RankResumed, RankSignal
from rankwatch.schema.records import Event, RankExit, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.liveness.failure import Failure
from rankwatch_agent.detect.liveness.hang import Hang
from rankwatch_agent.detect.liveness.rank_states import RankStates
from rankwatch_agent.detect.memory_trend import MemoryTrends

# A verdict looks at every rank, so it is not given on every tick.
_PERIOD_S = 0.25
_PERIOD_S_PER_RANK = 1e-4


class Liveness(Detector):
    wants = (RankInfo, StepRecord, RankPause, RankResumed, RankEnd, RankExit, RankSignal, Event, DeviceError)
    spans_trainings = True
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._states = RankStates(job)
        self._hang = Hang(self._states)
        self._failure = Failure(self._states)
        self._memory = MemoryTrends()
        self._now_s = 0.0

    def observe(self, source: Source, record: Any) -> tuple[()]:
        self._states.observe(source, record)
        if isinstance(record, StepRecord):
            self._hang.note_step(source.rank, record.step)
            self._memory.add(source.rank, record)
        return ()

    def tick(self, now_s: float) -> Iterator[Finding]:
        if abs(now_s - self._now_s) < _PERIOD_S + _PERIOD_S_PER_RANK * self.job.world_size:
            return
        self._now_s = now_s
        self._states.tick(now_s)
        yield from filter(None, (self._judge_failure(now_s), self._hang.judge(now_s)))

    def finish(self) -> Iterator[Finding]:
        self._states.tick(self._now_s)
        yield from filter(None, [self._judge_failure(math.inf)])

    def _judge_failure(self, now_s: float) -> Finding | None:
        found = self._failure.judge(now_s, self._hang.is_open)
        if (
            found
            and found.evidence.get("out_of_memory")
            and (verdict := self._memory.verdict(next(iter(found.ranks), None)))
        ):
            found.evidence["memory_was_growing"], sentence = verdict
            found.message += f" {sentence}"
        return found
