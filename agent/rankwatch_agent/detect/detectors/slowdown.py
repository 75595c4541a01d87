"""The job against its own past. It needs no peer, and so also sees all ranks slowing alike."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import Source
from rankwatch.schema.steps import DATA, StepRecord
from rankwatch_agent.detect.by_step import ByStep
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, in_order, known
from rankwatch_agent.detect.pace import (
    ASIDES,
    BEFORE_FORWARD,
    PARTS,
    Pace,
    busiest_line,
    spelt,
    straggler_reports,
)

# Whole steps take equally long on all ranks, so a few of them tell the job's pace.
_RANKS = 16
_WARM_UP_STEPS = 3
# Means over a stretch, since a loader's workers deliver in bursts. Medians over stretches, against stalls.
_STRETCH_STEPS, _LEAST_STRETCHES, _STRETCHES = 8, 2, 32
_SLOW_STRETCHES, _JUDGED_STRETCHES = 3, 9
NOTICEABLE, GRAVE = 1.2, 1.5
# Neighbours on a host slow all phases for a while. One phase alone, or a great leap, need not last so long.
LASTING_S, _LEAST_LOST_S = 30.0, 1.0
_ONE_PART, _ONE_PART_RATIO, _LEAP = 0.8, 1.35, 2.5
# For the rank's samples of its stack.
_PATIENCE_S = 6.0
_QUIET_S = 3600.0


class _Stretch(NamedTuple):
    pace: Pace
    # (step, seconds)
    steps: list[tuple[int, float]]


class Slowdown(Detector):
    wants = (StepRecord, StackSamples, StepFlops)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps: ByStep[StepRecord] = ByStep()
        self._profiles: dict[int | None, deque[StackSamples]] = defaultdict(lambda: deque(maxlen=4))
        self._flops: dict[int, float] = {}
        self._ranks: list[int | None] = []
        self._open: list[tuple[int, Pace]] = []
        self._seen = 0
        self._clock_s = self._open_s = 0.0
        self._infers_input = False
        self._usual: Pace | None = None
        self._is_settled = False
        self._ordinary: list[Pace] = []
        self._before: list[tuple[int, float]] = []
        # The slow spell under way: its first and latest stretches, and when it began.
        self._first: _Stretch | None = None
        self._slow: deque[Pace] = deque(maxlen=_JUDGED_STRETCHES)
        self._began_s, self._recovered, self._has_informed = 0.0, 0, False
        self._warned = (-_QUIET_S, 0.0)

    def observe(self, source: Source, record: StepRecord | StackSamples | StepFlops) -> tuple[()]:
        if (source.rank or 0) >= _RANKS:
            return ()
        if isinstance(record, StepRecord):
            self._steps.add(record.step, source.rank, record)
        elif isinstance(record, StackSamples):
            self._profiles[source.rank].append(record)
        elif not (source.rank or record.with_evaluation):
            self._flops = dict([*self._flops.items(), (record.step, record.flops)][-_STRETCHES:])
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for due, by_rank in self._steps.take(step):
            ranks = in_order(by_rank)
            if len(ranks) > len(self._ranks):
                self._ranks, self._open, self._ordinary, self._usual, self._first = ranks, [], [], None, None
            self._seen += 1
            records = [by_rank[rank] for rank in ranks]
            is_aside = any(part in each.seconds for each in records for part in ASIDES)
            if ranks != self._ranks or is_aside or self._seen <= _WARM_UP_STEPS or not records[0].duration_s:
                continue
            self._infers_input = any(phase[:2] == (DATA, 0) for phase in records[0].phases[:1])
            self._open.append((due, pace := Pace.of_step(records)))
            self._open_s += pace.seconds
            # Stretches grow to a second, so that the usual pace of short steps rests on more than a moment.
            if len(self._open) >= _STRETCH_STEPS and self._open_s >= min(self._clock_s / _STRETCHES, 1.0):
                self._close_stretch()
                yield from self._judge(is_over=False)

    def finish(self) -> Iterator[Finding]:
        return self._judge(is_over=True)

    def _close_stretch(self) -> None:
        pace = Pace.mean([each for _, each in self._open])
        stretch = _Stretch(pace, [(step, each.seconds) for step, each in self._open])
        if self._usual and pace.seconds >= NOTICEABLE * _expected_s(self._usual, pace):
            if self._first is None:
                self._first, self._began_s, self._has_informed = stretch, self._clock_s, False
                self._slow.clear()
            self._slow.append(pace)
            self._recovered = 0
        else:
            self._recovered += 1
            # One quick stretch does not end a spell that has lasted.
            if self._first is None or self._recovered > 1 or len(self._slow) < _SLOW_STRETCHES:
                self._first, self._before = None, stretch.steps
                self._learn(pace)
        self._clock_s += self._open_s
        self._open, self._open_s = [], 0.0

    def _learn(self, pace: Pace) -> None:
        """The usual pace only ever gets quicker while the work stays the same, so a creeping loss shows."""
        self._ordinary.append(pace)
        if len(self._ordinary) >= (_STRETCHES if self._is_settled else _LEAST_STRETCHES):
            latest, usual = Pace.median(self._ordinary), self._usual
            is_other_work = usual and abs(latest.work - usual.work) > 0.2 * usual.work
            if not (usual and self._is_settled) or is_other_work or latest.seconds < usual.seconds:
                self._usual = latest
        if len(self._ordinary) >= _STRETCHES:
            self._ordinary, self._is_settled = [], True

    def _judge(self, is_over: bool) -> Iterator[Finding]:
        if not (self._usual and self._first) or len(self._slow) < _SLOW_STRETCHES:
            return
        usual, now, lasted_s = self._usual, Pace.median(self._slow), self._clock_s - self._began_s
        since = _onset([*self._before, *self._first.steps], (usual.seconds + now.seconds) / 2)
        expected_s = max(_expected_s(usual, now), usual.seconds * self._flops_ratio(since))
        extra_s = now.seconds - expected_s
        waited_s = max(now.cpu_wait_s - usual.cpu_wait_s, 0.0)
        if now.seconds < NOTICEABLE * expected_s:
            return
        own_ratio = (now.seconds - waited_s) / expected_s
        extras = now.parts - usual.parts * expected_s / usual.seconds
        row, column = _where(extras, extra_s)
        is_one_part = extras[row, column] >= _ONE_PART * extra_s
        is_clear = own_ratio >= (_ONE_PART_RATIO if is_one_part else _LEAP)
        is_clear &= lasted_s * (1 - 1 / max(own_ratio, 1)) >= _LEAST_LOST_S
        if not (is_clear or lasted_s >= LASTING_S):
            return
        profiles = [each for each in self._profiles[self._ranks[row]] if each.first_step >= since]
        if not (profiles or is_over or lasted_s >= _PATIENCE_S + 4 * now.seconds):
            return
        is_grave = is_clear or now.seconds >= GRAVE * expected_s
        is_repeat = self._clock_s - self._warned[0] < _QUIET_S and now.seconds < NOTICEABLE * self._warned[1]
        # Unseen input may have grown, and a straggler has a finding of its own.
        may_warn = now.work and straggler_reports.get(self.job, -1) < since and not is_repeat
        severity: Severity = "warning" if is_grave and may_warn else "info"
        if severity == "info" and self._has_informed:
            return
        part = list(PARTS)[column]
        evidence: dict[str, Any] = {
            "since_step": since,
            "ratio": now.seconds / expected_s,
            "usual_seconds": expected_s,
            "seconds": now.seconds,
            "phase": part,
            "extra_seconds": dict(zip(PARTS, extras[row].tolist(), strict=True)),
        }
        where = BEFORE_FORWARD if part == DATA and self._infers_input else PARTS[part]
        ranks = [
            rank for rank, extra in zip(self._ranks, extras[:, column], strict=True) if extra >= extra_s / 2
        ]
        if waited_s >= extra_s / 2:
            evidence["rule"], cause = (
                "crowded_cpu",
                "spent waiting for a CPU core. Look at what else runs there",
            )
        elif now.gc_s - usual.gc_s >= extra_s / 2:
            evidence["rule"], cause = (
                "gc",
                "in garbage collection. Call gc.freeze(), and look for objects that pile up",
            )
        elif (line := busiest_line(profiles, part)) and line[2] * now.seconds >= extra_s / 2:
            evidence |= {"rule": "line", "line": str(line[0])}
            cause = f"in {spelt(line[0])}, {where}"
        else:
            evidence["rule"] = "phase"
            cause = (
                where if ranks else "spread over the phases. Look at the device's clocks and the host's load"
            )
        suspects = known(*ranks) if len(ranks) < len(self._ranks) or len(self._ranks) == 1 else []
        who = f"{self.job.describe(suspects)}, " if suspects else ""
        yield Finding(
            kind="slowdown",
            severity=severity,
            step=since,
            ranks=suspects,
            message=(
                f"{who}the job is {round(now.seconds / expected_s, 1):g} times slower since step {since} "
                f"({expected_s * 1e3:,.0f} ms a step, now {now.seconds * 1e3:,.0f} ms); "
                f"the extra time is {cause}."
            ),
            evidence=evidence,
            id=f"since {self._first.steps[0][0]}",
        )
        self._has_informed = True
        if is_grave:
            # The slow pace is the usual one from here on, until the job is quicker again.
            self._usual, self._ordinary, self._first, self._before = now, [], None, []
            self._warned = (self._clock_s, now.seconds) if severity == "warning" else self._warned

    def _flops_ratio(self, since: int) -> float:
        """The same input can take more arithmetic, as when layers are unfrozen."""
        before = [flops for step, flops in self._flops.items() if step < since]
        after = [flops for step, flops in self._flops.items() if step >= since]
        most = max(before, default=0.0)
        return after[-1] / most if after and most else 1.0


def _expected_s(usual: Pace, now: Pace) -> float:
    return usual.seconds * max(now.work / usual.work if usual.work else 1.0, 1.0)


def _onset(steps: list[tuple[int, float]], between_s: float) -> int:
    """The step from which on the most steps are slow, and before which the fewest are."""
    signs = np.array([1 if seconds > between_s else -1 for _, seconds in steps])
    from_here = np.cumsum(signs[::-1])
    return steps[len(steps) - 1 - int(np.argmax(from_here))][0]


def _where(extras: np.ndarray, extra_s: float) -> tuple[int, int]:
    """A rank and a part. Ranks wait for each other in backward, so that is suspected last."""
    own = extras.copy()
    own[:, list(PARTS).index("backward")] = 0
    chosen = own if own.max() >= extra_s / 2 else extras
    row, column = np.unravel_index(np.argmax(chosen), chosen.shape)
    return int(row), int(column)
