"""Ranks that keep their peers waiting.

Whole steps take equally long on all ranks, so what is compared is the time before the collective, the time
after it, and where that cannot tell, how long each rank stands in collectives.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from statistics import median, median_high, median_low
from typing import NamedTuple

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.findings import Finding
from rankwatch.schema.liveness import COMPILE, CPU_WAIT, GC, INPUT_CPU_WAIT
from rankwatch.schema.records import Source
from rankwatch.schema.steps import BACKWARD, DATA, FORWARD, OPTIMIZER, UNATTRIBUTED, StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.pace import PARTS, spelt, straggler_reports
from rankwatch_agent.detect.waits import Awaited, Waits

RATIO = 1.2
WINDOW, LATE_STEPS = 20, 15
# Less than this is noise. With a different rank on each step, it takes more to be sure.
_NOISE_S = 0.010
_ROTATING_NOISE_S = 0.025
# A straggler is reported again only after this many steps without it.
_QUIET_STEPS = 1000
_INPUT, _COMPUTE = "input", "compute"

# Cause -> (how the message puts it, advice for a steady straggler, advice for a rotating one).
_CAUSES = {
    _INPUT: (
        "in input or other code before the forward pass",
        "Look at its data loader and storage, and at work that only this rank does.",
        "Look for slow samples or storage, or add data workers.",
    ),
    _COMPUTE: (
        "in the forward and backward pass",
        "Compare its batches with its peers', and test its node with `rankwatch preflight`.",
        "Even out the work in the ranks' batches, for example by sequence length.",
    ),
    OPTIMIZER: (
        "in the optimizer",
        "Compare its share of the parameters with its peers', and test its node with `rankwatch preflight`.",
        "Look for work that the optimizer does on some steps only.",
    ),
    UNATTRIBUTED: (
        "in code between the backward pass and the update",
        "Look for work that only this rank does there.",
        "Look for work that the ranks do there in turn.",
    ),
    GC: (
        "in garbage collection",
        "Call gc.freeze() after set-up, or gc.disable() and collect on the same steps on all ranks.",
        "Call gc.disable() and collect on the same steps on all ranks.",
    ),
}


class _Times(NamedTuple):
    # Until the forward pass, and until the last local gradient. Under FSDP, or with buffers to broadcast,
    # peers wait inside the forward pass, so only the first tells them from a rank whose input is late.
    input_s: float
    total_s: float
    gc_s: float
    cpu_wait_s: float
    input_wait_s: float
    # When the forward pass began, by the clock of the rank's host.
    forward_at_s: float
    # Past the reduction. Peers wait for these in their next passes.
    optimizer_s: float = 0.0
    unattributed_s: float = 0.0
    passes_s: float = 0.0
    forward_s: float = 0.0
    began_s: float = 0.0


class _Lag(NamedTuple):
    seconds: float
    # What is left of it without any wait for a core.
    sure_s: float
    peers_s: float
    cause: str
    # For compute: the pass that accounts for it, if one does.
    phase: str = ""


class Straggler(Detector):
    wants = (StepRecord, StackSamples)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pending: dict[int, dict[Hashable, dict[int, _Times]]] = defaultdict(lambda: defaultdict(dict))
        self._window: deque[dict[int, _Lag]] = deque(maxlen=WINDOW)
        # A rank, or None for a rotating straggler -> the last step on which it was one.
        self._known: dict[int | None, int] = {}
        self._waits = Waits()

    def observe(self, source: Source, record: StepRecord | StackSamples) -> tuple[()]:
        if source.rank is None or self.job.world_size == 1:
            return ()
        info = self.job.ranks.get(source.rank)
        stage = info.mesh.get("pipeline") if info else None
        is_staged = stage and stage.size > 1
        if isinstance(record, StackSamples):
            # Stages wait for each other by design.
            if not is_staged:
                self._waits.add_profile(source.rank, record)
            return ()
        self._waits.add_step(source.rank, record)
        times = _stage_times(record) if is_staged else _times(record)
        if times and not any(part in record.seconds for part in (COMPILE, SAVE, LOAD)):
            first_tensor = self.job.tensor(source.rank, 0)
            role = (stage, first_tensor and first_tensor.name, record.loss is None)
            self._pending[record.step][role][source.rank] = times
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for due in sorted(pending for pending in self._pending if pending <= step):
            groups = [peers for peers in self._pending.pop(due).values() if len(peers) > 1]
            if groups:
                self._window.append({rank: lag for peers in groups for rank, lag in _lags(peers, self.job)})
                if sum(map(bool, self._window)) >= LATE_STEPS:
                    yield from self._judge(due)
        awaited = self._waits.awaited(self.job.world_size)
        if new := [each for each in awaited if each.seconds >= _NOISE_S and self._is_new(each.rank, step)]:
            yield self._awaited_finding(step, new)

    def _awaited_finding(self, step: int, awaited: list[Awaited]) -> Finding:
        worst = max(awaited, key=lambda each: each.seconds)
        phase = worst.line and (worst.line[1] or UNATTRIBUTED)
        cause = {DATA: _INPUT, OPTIMIZER: OPTIMIZER, UNATTRIBUTED: UNATTRIBUTED}.get(phase or "", _COMPUTE)
        evidence = {
            "pattern": "steady",
            "cause": cause,
            "late_steps": worst.steps,
            "extra_seconds": worst.seconds,
            "peer_seconds": worst.step_seconds - worst.seconds,
        }
        what = (
            f"kept the others waiting: they stand {worst.seconds * 1e3:,.0f} ms a step longer in collectives"
        )
        if worst.line and phase:
            evidence |= {"line": str(worst.line[0]), "phase": phase}
            what += f", while it is in {spelt(worst.line[0])}, {PARTS.get(phase, PARTS[UNATTRIBUTED])}"
        ranks = sorted(each.rank for each in awaited)
        straggler_reports[self.job] = step, ranks
        return self.finding("straggler", "warning", ranks, step, f"{what}. {_CAUSES[cause][1]}", evidence)

    def _judge(self, step: int) -> Iterator[Finding]:
        late_steps = Counter(rank for lags in self._window for rank in lags)
        if steady := sorted(rank for rank, count in late_steps.items() if count >= LATE_STEPS):
            if new := [rank for rank in steady if self._is_new(rank, step)]:
                yield self._finding(
                    step,
                    "steady",
                    [{rank: lags[rank] for rank in new if rank in lags} for lags in self._window],
                )
            return
        # A rank that is late on most steps is on its way to being a steady straggler, or has been one.
        if len(self._window) < WINDOW or max(late_steps.values()) > 0.6 * WINDOW:
            return
        clear = [
            {rank: lag for rank, lag in lags.items() if lag.sure_s >= _ROTATING_NOISE_S}
            for lags in self._window
        ]
        if sum(map(bool, clear)) >= LATE_STEPS and self._is_new(None, step):
            yield self._finding(step, "rotating", clear)

    def _is_new(self, straggler: int | None, step: int) -> bool:
        last_step, self._known[straggler] = self._known.get(straggler), step
        return last_step is None or step - last_step > _QUIET_STEPS

    def _finding(self, step: int, pattern: str, window: list[dict[int, _Lag]]) -> Finding:
        ranks = sorted({rank for lags in window for rank in lags})
        worst = [max(lags.values()) for lags in window if lags]
        ((cause, _),) = Counter(lag.cause for lag in worst).most_common(1)
        lag_s, peers_s = median(lag.seconds for lag in worst), median(lag.peers_s for lag in worst)
        where, steady_advice, rotating_advice = _CAUSES[cause]
        ((phase, _),) = Counter(lag.phase for lag in worst if lag.cause == cause).most_common(1)
        if phase == UNATTRIBUTED:
            where, steady_advice, rotating_advice = "in code between the passes", *_CAUSES[phase][1:]
        elif phase:
            where = PARTS[phase]
        if pattern == "steady":
            what, advice = "kept the others waiting", steady_advice
        else:
            what, advice = "took turns at keeping the others waiting", rotating_advice
        what += (
            f" on {len(worst)} of the last {len(window)} steps: "
            f"{lag_s * 1e3:,.0f} ms more than peers {where}. {advice}"
        )
        evidence = {
            "pattern": pattern,
            "cause": cause,
            "late_steps": len(worst),
            "extra_seconds": lag_s,
            "peer_seconds": peers_s,
            **({"phase": phase} if phase else {}),
        }
        straggler_reports[self.job] = step, ranks
        return self.finding("straggler", "warning", ranks, step, what, evidence)


def _times(record: StepRecord) -> _Times | None:
    # Micro-batches after the first fetch their input later.
    seconds = record.seconds.get
    later_input_s = seconds(DATA, 0.0)
    for phase, start_ns, end_ns in record.phases:
        if phase == DATA:
            later_input_s -= (end_ns - start_ns) / 1e9
        elif phase == FORWARD:
            input_s, wait_s = start_ns / 1e9 + max(later_input_s, 0.0), seconds(CPU_WAIT, 0.0)
            return _Times(
                input_s=input_s,
                total_s=record.local_seconds or input_s + seconds(FORWARD, 0.0),
                gc_s=seconds(GC, 0.0),
                cpu_wait_s=wait_s,
                input_wait_s=min(seconds(INPUT_CPU_WAIT, wait_s) + max(later_input_s, 0.0), wait_s),
                forward_at_s=record.start_ns / 1e9 + input_s,
                optimizer_s=seconds(OPTIMIZER, 0.0),
                unattributed_s=record.unattributed_s,
                passes_s=seconds(FORWARD, 0.0) + seconds(BACKWARD, 0.0),
                forward_s=seconds(FORWARD, 0.0),
                began_s=record.start_ns / 1e9,
            )
    return None


def _stage_times(record: StepRecord) -> _Times | None:
    """A pipeline stage waits for its neighbours everywhere but in its forward passes."""
    seconds = record.seconds.get
    forward_s = seconds(FORWARD, 0.0)
    return (
        _Times(0, forward_s, seconds(GC, 0), seconds(CPU_WAIT, 0), 0, 0, forward_s=forward_s)
        if forward_s
        else None
    )


def _lags(peers: dict[int, _Times], job: Job) -> list[tuple[int, _Lag]]:
    typical = _Times(*map(median_low, zip(*peers.values(), strict=True)))
    least_s = max(_NOISE_S, (RATIO - 1) * typical.total_s)
    early = list(_early_lags(peers, typical, least_s, job))
    if early:
        # A sharded optimizer, or a reduction by hand, waits for a rank that was late before it. But a rank
        # that is slow there begins its steps late, and the others wait in their passes. Clocks tell which.
        last = max(peers.values(), key=_after_s)
        early = [
            (rank, lag)
            for rank, lag in early
            if min(_after_s(last) - _after_s(peers[rank]), last.began_s - peers[rank].began_s)
            < lag.seconds / 2
        ]
    return early or list(_late_lags(peers, typical))


def _after_s(times: _Times) -> float:
    return times.optimizer_s + times.unattributed_s


def _late_lags(peers: dict[int, _Times], typical: _Times) -> Iterator[tuple[int, _Lag]]:
    longest_passes_s = median_high(times.passes_s for times in peers.values())
    for rank, times in peers.items():
        # Its own time between the phases is work, and no wait, if it waits that much less in its passes.
        between_s = min(times.unattributed_s - typical.unattributed_s, longest_passes_s - times.passes_s)
        lag_s, cause = max((times.optimizer_s - typical.optimizer_s, OPTIMIZER), (between_s, UNATTRIBUTED))
        own_s = times.total_s + typical.optimizer_s
        if (sure_s := lag_s - times.cpu_wait_s - typical.cpu_wait_s) >= max(_NOISE_S, (RATIO - 1) * own_s):
            yield rank, _Lag(lag_s, sure_s, own_s, cause)


def _early_lags(
    peers: dict[int, _Times], typical: _Times, least_s: float, job: Job
) -> Iterator[tuple[int, _Lag]]:
    behind_s: dict[int, float] | None = None
    for rank, times in peers.items():
        input_s, total_s = times.input_s - typical.input_s, times.total_s - typical.total_s
        # A peer that waits for a core starts its step later, and so sits through less of a collective.
        sure_s = total_s - times.cpu_wait_s - typical.cpu_wait_s
        if input_s - times.input_wait_s >= least_s:
            behind_s = _behind_on_host(peers, job) if behind_s is None else behind_s
            # It began its forward pass with the others, so it had waited for them, as at a barrier.
            if behind_s.get(rank, math.inf) - times.input_wait_s < _NOISE_S:
                continue
            sure_s = max(sure_s, input_s - times.input_wait_s)
        if sure_s >= least_s:
            lag_s = max(input_s, total_s)
            parts = ((GC, times.gc_s - typical.gc_s), (_INPUT, input_s))
            cause = next((name for name, seconds in parts if seconds >= lag_s / 2), _COMPUTE)
            share = (times.forward_s - typical.forward_s) / lag_s
            phase = FORWARD if share >= 0.75 else BACKWARD if share <= 0.25 else ""
            # Time between the passes, as for a fetch, is in neither.
            if cause == _COMPUTE and times.unattributed_s - typical.unattributed_s >= lag_s / 2:
                phase = UNATTRIBUTED
            yield rank, _Lag(lag_s, sure_s, typical.total_s, cause, phase if cause == _COMPUTE else "")


def _behind_on_host(peers: dict[int, _Times], job: Job) -> dict[int, float]:
    """How much later each rank began its forward pass than the quickest on its host, whose clock it shares.
    Those about as quick are left out, since a host can be late as a whole."""
    hosts: dict[str | None, dict[int, _Times]] = defaultdict(dict)
    for rank, times in peers.items():
        hosts[job.ranks[rank].host if rank in job.ranks else None][rank] = times
    behind_s = {}
    for ranks in hosts.values():
        quickest = min(ranks.values(), key=lambda times: times.input_s)
        for rank, times in ranks.items():
            if times.input_s - quickest.input_s >= _NOISE_S:
                behind_s[rank] = times.forward_at_s - quickest.forward_at_s
    return behind_s
