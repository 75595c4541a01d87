"""The job against its own past. It needs no peer, and so also sees all ranks slowing alike."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import Source
from rankwatch.schema.steps import BACKWARD, DATA, FORWARD, StepRecord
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
_LATEST_STEPS = 4096
NOTICEABLE, GRAVE = 1.2, 1.5
# Neighbours on a host slow all phases for a while. One phase alone, or a great leap, need not last so long.
LASTING_S, _LEAST_LOST_S = 30.0, 1.0
_ONE_PART, _ONE_PART_RATIO, _LEAP = 0.8, 1.35, 2.5
# Times as long as on a free CPU: a crowded one, and by how much it must grow to be more crowded than it was.
_CROWDED, _MORE_CROWDED = 1.5, 1.25
# For the rank's samples of its stack.
_PATIENCE_S = 6.0
_QUIET_S = 3600.0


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
        self._seen = self._step = 0
        self._clock_s = self._open_s = 0.0
        self._infers_input = False
        self._usual: Pace | None = None
        self._is_settled = False
        self._ordinary: list[Pace] = []
        self._before: list[tuple[int, Pace]] = []
        # The slow spell under way: its first and its latest steps, its latest stretches, and when it began.
        self._first: list[tuple[int, Pace]] | None = None
        self._latest: deque[tuple[int, Pace]] = deque(maxlen=_LATEST_STEPS)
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
            self._seen, self._step = self._seen + 1, due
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
        if self._usual and pace.seconds >= NOTICEABLE * _expected_s(self._usual, pace):
            if self._first is None:
                self._first, self._began_s, self._has_informed = [], self._clock_s, False
                self._slow.clear()
                self._latest.clear()
            # Noise may have opened the spell long before its cause came.
            (self._latest if self._first else self._first).extend(self._open)
            self._slow.append(pace)
            self._recovered = 0
        else:
            self._recovered += 1
            # One quick stretch does not end a spell that has lasted.
            if self._first is None or self._recovered > 1 or len(self._slow) < _SLOW_STRETCHES:
                self._first, self._before = None, self._open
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
        around = [*self._before, *self._first, *self._latest]
        since = _onset([(step, each.seconds) for step, each in around], (usual.seconds + now.seconds) / 2)
        expected_s = max(_expected_s(usual, now), usual.seconds * self._flops_ratio(since))
        extra_s = now.seconds - expected_s
        if now.seconds < NOTICEABLE * expected_s:
            return
        extras = now.parts - usual.parts * expected_s / usual.seconds
        reported_at, stragglers = straggler_reports.get(self.job, (-1, []))
        rows = [row for row, rank in enumerate(self._ranks) if reported_at >= since and rank in stragglers]
        row, column = _where(extras, extra_s, rows)
        part = list(PARTS)[column]
        own_s = _uncrowded_s(usual, now)
        own_ratio, is_one_part = own_s / expected_s, extras[row, column] >= _ONE_PART * extra_s
        is_clear = own_ratio >= (_ONE_PART_RATIO if is_one_part else _LEAP)
        is_clear &= lasted_s * (1 - 1 / max(own_ratio, 1)) >= _LEAST_LOST_S
        is_doubtful = self._is_doubtful(usual, now, part, own_ratio)
        is_clear &= not is_doubtful
        if not (is_clear or lasted_s >= LASTING_S):
            return
        if is_one_part:
            in_part = [(step, each.parts[row, column]) for step, each in around]
            since = _onset(in_part, (usual.parts + now.parts)[row, column] / 2)
        profiles = [each for each in self._profiles[self._ranks[row]] if each.first_step >= since]
        # Among peers, the samples may first name a straggler.
        is_sampled = len(profiles) > 1 and profiles[1].step + _STRETCH_STEPS <= self._step
        if not (
            is_sampled
            or (profiles and len(self._ranks) == 1)
            or is_over
            or lasted_s >= _PATIENCE_S + 4 * now.seconds
        ):
            return
        is_grave = is_clear or (own_ratio >= GRAVE and not is_doubtful)
        is_repeat = self._clock_s - self._warned[0] < _QUIET_S and now.seconds < NOTICEABLE * self._warned[1]
        # Unseen input may have grown, and a straggler has a finding of its own.
        may_warn = now.work and reported_at < since and not is_repeat
        severity: Severity = "warning" if is_grave and may_warn else "info"
        if severity == "info" and self._has_informed:
            return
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
        if now.seconds - own_s >= extra_s / 2 and not is_grave:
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
        if is_doubtful and evidence["rule"] != "crowded_cpu":
            cause += ". The CPU is crowded, which may explain it"
        suspects = known(*ranks) if len(ranks) < len(self._ranks) or len(self._ranks) == 1 else []
        suspects = stragglers if rows else suspects
        who = f"{self.job.describe(suspects)}, " if suspects else ""
        yield Finding(
            kind="slowdown",
            severity=severity,
            step=since,
            ranks=suspects,
            message=(
                f"{who}the job is {round(now.seconds / expected_s, 1):g} times slower since step {since} "
                f"({_ms(expected_s)} a step, now {_ms(now.seconds)}); "
                f"the extra time is {cause}."
            ),
            evidence=evidence,
            id=f"since {self._first[0][0]}",
        )
        self._has_informed = True
        if is_grave:
            # The slow pace is the usual one from here on, until the job is quicker again.
            self._usual, self._ordinary, self._first, self._before = now, [], None, []
            self._warned = (self._clock_s, now.seconds) if severity == "warning" else self._warned

    def _is_doubtful(self, usual: Pace, now: Pace, part: str, own_ratio: float) -> bool:
        """How long data workers and the threads of a collective wait for a core is not known."""
        has_peers = part in (FORWARD, BACKWARD) and len(self._ranks) > 1
        if not (has_peers or (part == DATA and not self._infers_input)):
            return False
        if (rise := now.crowding / usual.crowding) >= _MORE_CROWDED:
            return own_ratio < _LEAP * rise
        return now.crowding >= _CROWDED and own_ratio < _LEAP

    def _flops_ratio(self, since: int) -> float:
        """The same input can take more arithmetic, as when layers are unfrozen."""
        before = [flops for step, flops in self._flops.items() if step < since]
        after = [flops for step, flops in self._flops.items() if step >= since]
        most = max(before, default=0.0)
        return after[-1] / most if after and most else 1.0


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds < 0.01 else f"{seconds * 1e3:,.0f} ms"


def _uncrowded_s(usual: Pace, now: Pace) -> float:
    """What a step would take now, had the CPU been no more crowded than it was."""
    waited_s = max(now.cpu_wait_s - now.cpu_run_s * (usual.crowding - 1), 0.0) / len(now.parts)
    return min(now.seconds * usual.crowding / now.crowding, now.seconds - waited_s)


def _expected_s(usual: Pace, now: Pace) -> float:
    return usual.seconds * max(now.work / usual.work if usual.work else 1.0, 1.0)


def _onset(steps: list[tuple[int, float]], between_s: float) -> int:
    """The step from which on they are most above `between_s`. One stall counts for no more than two steps."""
    above = np.minimum(np.array([seconds for _, seconds in steps]) - between_s, 2 * between_s)
    return steps[len(steps) - 1 - int(np.argmax(np.cumsum(above[::-1])))][0]


def _where(extras: np.ndarray, extra_s: float, stragglers: list[int]) -> tuple[int, int]:
    """A row and a column. Ranks wait for each other in their passes, so those are suspected last."""
    if stragglers:
        extras = np.where(np.isin(np.arange(len(extras)), stragglers)[:, None], extras, -np.inf)
    for passes in ((FORWARD, BACKWARD), (BACKWARD,), ()):
        own = np.where([part in passes for part in PARTS], -np.inf, extras)
        if own.max() >= extra_s / 2:
            break
    row, column = np.unravel_index(np.argmax(own), own.shape)
    return int(row), int(column)
