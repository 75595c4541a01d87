"""Splits a run's wall time into productive steps and the ways in which time was lost."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.history import Restored
from rankwatch.schema.liveness import COMPILE, EVALUATION, RankEnd, RankPause
from rankwatch.schema.records import RankExit, RankInfo, Record, Source, Span
from rankwatch.schema.steps import DATA, StepRecord
from rankwatch_agent.analysis.history import Timeline, TrainingKey
from rankwatch_agent.store.run_folder import Run

LABELS = {
    "productive": "productive steps",
    "start_up": "start-up and shutdown",
    "compilation": "compilation",
    "input": "waiting for input",
    "unattributed": "unattributed",
    "checkpoints": "saving and loading",
    "evaluation": "evaluation",
    "stalls": "stalls",
    "repeated": "steps repeated after a restart",
    "down": "down between attempts",
}
# What a step can lose time to, in the order in which they claim it.
_LOSSES = ("compilation", "checkpoints", "evaluation", "unattributed", "input")
# A step has stalled when it takes this many times as long as is typical, and a second more.
_STALL_RATIO, _STALL_S = 3.0, 1.0
# Up to this share of a step, the time between its phases is the loss, clipping and the like: productive.
_ORDINARY_GAPS = 0.1


@dataclass(frozen=True)
class Goodput:
    wall_s: float
    # Keyed like LABELS. They add up to `wall_s`.
    seconds: dict[str, float]
    repeated_steps: int

    @property
    def fraction(self) -> float:
        return self.seconds["productive"] / self.wall_s if self.wall_s else 0.0


@dataclass
class _Attempt:
    start_ns: float = math.inf
    end_ns: int = 0
    has_failed: bool = False
    exited: set[int | None] = field(default_factory=set)
    # (training, how often its count has started again, step) -> its earliest start, its latest end, each of
    # _LOSSES, and its time before the forward pass where no loader is timed. Each is the most on any rank,
    # since the others wait for that one.
    steps: dict[tuple[int, int, int], list[float]] = field(default_factory=dict)
    latest: dict[int | None, dict[int, tuple[int, int]]] = field(default_factory=lambda: defaultdict(dict))
    last_start_ns: dict[int | None, int] = field(default_factory=dict)
    checkpoint_spans: list[tuple[int, int]] = field(default_factory=list)

    def add_step(self, rank: int | None, training: int, record: StepRecord) -> None:
        lap, number = self.latest[rank].get(training, (0, -1))
        self.latest[rank][training] = (lap + (record.step <= number), record.step)
        key = (training, *self.latest[rank][training])
        self.last_start_ns[rank] = record.start_ns
        seconds = record.seconds.get
        blocked_s, evaluation_s = seconds(SAVE, 0) + seconds(LOAD, 0), seconds(EVALUATION, 0)
        is_inferred = bool(record.phases) and record.phases[0][:2] == (DATA, 0)
        data_s = seconds(DATA, 0)
        input_s, gap_s = (0, max(data_s - evaluation_s, 0)) if is_inferred else (data_s, 0)
        between_s = record.unattributed_s if record.unattributed_s > _ORDINARY_GAPS * record.duration_s else 0
        lost_s = seconds(COMPILE, 0), blocked_s, evaluation_s, between_s, input_s
        row = [record.start_ns, record.end_ns, *lost_s, gap_s]
        if known := self.steps.get(key):
            row = [min(known[0], row[0]), *map(max, known[1:], row[1:])]
        self.steps[key] = row
        self.end_ns = max(self.end_ns, record.end_ns)


class Ledger:
    """Takes a run's records in any order of ranks."""

    wants = (RankInfo, StepRecord, RankExit, RankEnd, RankPause, Span, Restored)

    def __init__(self) -> None:
        self._attempts: dict[int, _Attempt] = defaultdict(_Attempt)
        self.timeline = Timeline()

    def add(self, source: Source, record: Record) -> None:
        if not isinstance(record, self.wants):
            return
        self.timeline.add(source, record)
        attempt = self._attempts[source.attempt]
        if isinstance(record, StepRecord):
            attempt.add_step(source.rank, source.training, record)
        elif isinstance(record, RankInfo):
            attempt.start_ns = min(attempt.start_ns, record.process_start_ns)
        elif isinstance(record, RankExit):
            attempt.exited.add(source.rank)
            attempt.end_ns = max(attempt.end_ns, record.time_ns)
        elif isinstance(record, RankEnd):
            attempt.has_failed |= not record.is_clean
            attempt.exited.add(source.rank)
            attempt.end_ns = max(attempt.end_ns, record.time_ns or record.last_progress_ns)
            training = self.timeline.under_way(source).training
            for brief in record.last_steps:
                is_new = brief.step > attempt.latest[source.rank].get(training, (0, -1))[1]
                if is_new and brief.start_ns >= attempt.last_start_ns.get(source.rank, 0):
                    step = StepRecord(step=brief.step, start_ns=brief.start_ns, end_ns=brief.end_ns)
                    attempt.add_step(source.rank, training, step)
        elif isinstance(record, RankPause):
            attempt.end_ns = max(attempt.end_ns, record.time_ns)
        elif isinstance(record, Span) and record.name in ("checkpoint.save", "checkpoint.load"):
            attempt.checkpoint_spans.append((record.start_ns, record.end_ns))

    def result(self) -> Goodput | None:
        attempts = {number: attempt for number, attempt in sorted(self._attempts.items()) if attempt.end_ns}
        if not any(attempt.steps for attempt in attempts.values()):
            return None
        seconds = dict.fromkeys(LABELS, 0.0)
        repeated_steps, clock_ns = 0, None
        for number, attempt in attempts.items():
            keys = sorted(attempt.steps, key=lambda key: attempt.steps[key][1])
            rows = np.array([attempt.steps[key] for key in keys], float).reshape(-1, len(_LOSSES) + 3)
            start_ns = min(attempt.start_ns, *rows[:1, 0], attempt.end_ns)
            if clock_ns is not None:
                seconds["down"] += max(start_ns - clock_ns, 0) / 1e9
                start_ns = max(start_ns, clock_ns)
            clock_ns = max(attempt.end_ns, start_ns)
            trainings = np.array([key[0] for key in keys], np.int64)
            since = {
                of: self.timeline.repeated_from(TrainingKey(number, of)) for of in set(trainings.tolist())
            }
            is_repeated = np.array([step >= since[training] for training, _, step in keys], bool)
            repeated_steps += int(is_repeated.sum())
            _account(seconds, attempt, rows, trainings, is_repeated, start_ns, clock_ns)
        return Goodput(sum(seconds.values()), seconds, repeated_steps)


def _account(
    seconds: dict[str, float],
    attempt: _Attempt,
    rows: NDArray[np.float64],
    trainings: NDArray[np.int64],
    is_repeated: NDArray[np.bool_],
    start_ns: float,
    end_ns: float,
) -> None:
    # Each step runs from the end of the one before, so that no moment counts twice.
    edges = np.maximum.accumulate(np.clip([*rows[:1, 0], *rows[:, 1]] or [end_ns], start_ns, end_ns))
    left_s = np.diff(edges) / 1e9
    # The usual time before the forward pass is for input; a sudden long one could be anything.
    rows[:, -2] += rows[:, -1] - _excess_s(rows[:, -1])
    # And a sudden long one between the phases is a stall.
    rows[:, -3] -= _excess_s(rows[:, -3])
    for column, name in enumerate(_LOSSES, 2):
        lost_s = np.minimum(rows[:, column], left_s)
        seconds[name] += float(lost_s.sum())
        left_s -= lost_s
    # Each training has its own pace, and its first step includes setting it up.
    stalled_s, is_first = np.zeros_like(left_s), np.zeros(len(left_s), bool)
    for training, first in zip(*np.unique(trainings, return_index=True), strict=True):
        stalled_s[trainings == training], is_first[first] = _excess_s(left_s[trainings == training]), True
    left_s -= stalled_s
    seconds["start_up"] += float(stalled_s[is_first].sum())
    seconds["stalls"] += float(stalled_s[~is_first].sum())
    seconds["repeated"] += float(left_s[is_repeated].sum())
    seconds["productive"] += float(left_s[~is_repeated].sum())
    ended_well = not attempt.has_failed and attempt.exited >= attempt.latest.keys()
    for name, since_ns, until_ns in (
        ("start_up", start_ns, edges[0]),
        ("start_up" if ended_well else "stalls", edges[-1], end_ns),
    ):
        checkpoints_s = _covered_ns(attempt.checkpoint_spans, since_ns, until_ns) / 1e9
        seconds["checkpoints"] += checkpoints_s
        seconds[name] += float(until_ns - since_ns) / 1e9 - checkpoints_s


def _excess_s(times_s: NDArray[np.float64]) -> NDArray[np.float64]:
    typical_s = np.median(times_s) if len(times_s) else 0.0
    return np.where(times_s > _STALL_RATIO * typical_s + _STALL_S, times_s - typical_s, 0.0)


def _covered_ns(spans: list[tuple[int, int]], since_ns: float, until_ns: float) -> float:
    covered_ns = 0.0
    for start_ns, end_ns in sorted(spans):
        if (overlap_ns := min(end_ns, until_ns) - max(start_ns, since_ns)) > 0:
            covered_ns, since_ns = covered_ns + overlap_ns, end_ns
    return float(covered_ns)


def goodput(run: Run) -> Goodput | None:
    """None when no step is stored."""
    ledger = Ledger()
    for source, record in run.records(*Ledger.wants):
        ledger.add(source, record)
    return ledger.result()
