"""Tells the rank that failed first from those that it took with it."""

import math
from collections.abc import Mapping

import msgspec

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.liveness import RankEnd
from rankwatch_agent.detect.job import in_order, known
from rankwatch_agent.detect.liveness.rank_states import (
    MISMATCH_ADVICE,
    SURVIVED_STEPS,
    Rank,
    RankStates,
    grouped,
    outliers,
    source_line,
    step_and_phase,
)
from rankwatch_agent.detect.liveness.stops import (
    TOGETHER_NS,
    as_asked,
    is_terminated,
    stop_finding,
    whole_job_signal,
)

# How long the other ranks get to report: briefly once a cause is in hand, longer while there is none.
_GATHER_S = 2.0
_GATHER_WITHOUT_CAUSE_S = 10.0
_SHOWN_STEPS = 16


class Failure:
    def __init__(self, states: RankStates) -> None:
        self._states = states
        self._due_s: float | None = None
        self._judged: set[Rank] = set()
        self._survived_at_step = -math.inf
        self._has_told_of_stop = False
        self._latest: Finding | None = None
        # When each rank's device error is reported by itself, unless the rank has ended by then.
        self._device_due_s: dict[Rank, float] = {}

    def judge(self, now_s: float, after_hang: bool) -> Finding | None:
        """With `now_s` infinite, nothing more will be heard."""
        states = self._states
        if states.device_errors and (finding := self._outlived_device(now_s)):
            return finding
        self._judged &= states.ended.keys()
        if finding := self._with_late_followers():
            return finding
        may_be_stopping = (
            states.signalled and states.job.exited and not self._has_told_of_stop and whole_job_signal(states)
        )
        if len(states.ended) == len(self._judged) and not may_be_stopping:
            return None
        ends = {
            rank: as_asked(states, rank)
            for rank, end in states.ended.items()
            if rank not in self._judged and end.step > self._survived_at_step and not end.is_clean
        }
        causes = {rank: end for rank, end in ends.items() if _is_cause(end) or rank in states.device_errors}
        if ends or states.signalled:
            # Who went astray shows only in where the others end.
            awaits_peers = self._gloo_aborted(causes) and states.nodes.keys() - states.ended.keys()
            due_s = now_s + (_GATHER_S if causes and not awaits_peers else _GATHER_WITHOUT_CAUSE_S)
            self._due_s = min(due_s, self._due_s or due_s)
            if now_s < self._due_s:
                return None
        self._judged, self._due_s = set(states.ended), None
        if states.halted_ns:
            halted_ns = min(states.halted_ns.values())
            ends = causes = {
                rank: end
                for rank, end in causes.items()
                if rank not in states.halted_ns and (end.time_ns or halted_ns) < halted_ns
            }
        elif name := whole_job_signal(states):
            # Gloo and NCCL abort a rank whose peer has gone.
            causes = {
                rank: end
                for rank, end in causes.items()
                if end.out_of_memory or not (end.cause == "unknown" or end.detail == "SIGABRT")
            }
            is_news, self._has_told_of_stop = not (self._has_told_of_stop or after_hang), True
            if not causes:
                return stop_finding(states, name) if is_news else None
        if not ends:
            return None
        self._survived_at_step = max(end.step for end in ends.values()) + SURVIVED_STEPS
        if after_hang:
            # Timeouts, watchdogs and the user's own kill are how a hang ends.
            causes = {rank: end for rank, end in causes.items() if end.cause == "exception"}
            return self._first_of(causes, ends) if causes else None
        if not causes:
            return self._without_cause(ends)
        return (self._mismatch(ends) if self._gloo_aborted(causes) else None) or self._first_of(causes, ends)

    def _gloo_aborted(self, causes: dict[Rank, RankEnd]) -> bool:
        """Gloo aborts the rank that receives more than it expects, which is not the rank that went astray."""
        return all(end.detail == "SIGABRT" and end.in_native_thread for end in causes.values()) and not any(
            info.device.startswith("cuda") for info in self._states.job.ranks.values()
        )

    def _with_late_followers(self) -> Finding | None:
        """Peers fail only once the suspect's process is gone, which can be long after it has raised."""
        states, latest = self._states, self._latest
        if latest is None or len(states.ended) == len(self._judged):
            return None
        late = {
            rank
            for rank in states.ended.keys() - self._judged
            if states.ended[rank].step <= self._survived_at_step
        }
        self._judged |= late
        taken = {rank for rank in late - states.halted_ns.keys() if not states.ended[rank].is_clean}
        followers = known(*taken.union(latest.evidence["followed_by"]).difference(latest.ranks))
        if followers == latest.evidence["followed_by"]:
            return None
        # The message stays as it was printed.
        self._latest = msgspec.structs.replace(latest, evidence={**latest.evidence, "followed_by": followers})
        return self._latest

    def _outlived_device(self, now_s: float) -> Finding | None:
        """The job usually raises the error itself, but it may catch it or wait for a peer instead."""
        states, due_s = self._states, self._device_due_s
        errors = {rank: error for rank, error in states.device_errors.items() if rank not in states.ended}
        for rank in errors:
            due_s.setdefault(rank, now_s + _GATHER_WITHOUT_CAUSE_S)
        if self._survived_at_step > -math.inf or not any(due_s[rank] <= now_s for rank in errors):
            return None
        first = min(errors.values(), key=lambda error: error.time_ns)
        suspects = in_order(rank for rank, error in errors.items() if error.detail == first.detail)
        self._survived_at_step = first.step + SURVIVED_STEPS
        what = f"step {first.step}, has a GPU that failed: {first.detail}"
        advice = "Restart the job; CUDA_LAUNCH_BLOCKING=1 then shows which kernel it was."
        evidence = {"cause": "device", "detail": first.detail}
        return self._finding(suspects, first.step, "critical", what, advice, {}, evidence)

    def _mismatch(self, ends: dict[Rank, RankEnd]) -> Finding | None:
        """The ranks that ended on another line than most."""
        placed = {rank: end for rank, end in ends.items() if end.stack}
        groups = grouped(placed, lambda end: source_line(end.stack))
        if len(groups) < 2:
            return None
        suspects = outliers(groups)
        odd, usual = placed[suspects[0]], placed[groups[0][0]]
        what = (
            f"step {odd.step}, was{source_line(odd.stack)} when a collective failed, and"
            f" {self._states.describe(groups[0])}{source_line(usual.stack)}"
        )
        evidence = {"cause": "mismatch", "detail": odd.detail, "stack": [str(frame) for frame in odd.stack]}
        return self._finding(in_order(suspects), odd.step, "critical", what, MISMATCH_ADVICE, ends, evidence)

    def _first_of(self, candidates: dict[Rank, RankEnd], ends: dict[Rank, RankEnd]) -> Finding:
        first = min(candidates.values(), key=_order)
        suspects = in_order([rank for rank, end in candidates.items() if _is_together(first, end)])
        took_others = len(suspects) < len(ends)
        # Where no end was seen, one rank is last in its step by chance, also when all were told to stop.
        is_guess = first.cause == "unknown" and not any(end.time_ns for end in ends.values())
        is_fault = first.cause != "unknown" or first.out_of_memory or (took_others and not is_guess)
        severity: Severity = (
            "critical" if is_fault and (took_others or not is_terminated(first)) else "warning"
        )
        what, advice = _account(first)
        if is_guess and not first.out_of_memory:
            advice = f"No agent saw it end, so the whole job may have been told to stop. {advice}"
        error = self._states.device_errors.get(suspects[0])
        if error and error.detail not in first.detail:
            what = f"{what.rstrip('.')}, after its GPU had failed: {error.detail}"
        evidence = {
            "cause": first.cause,
            "detail": first.detail,
            "out_of_memory": first.out_of_memory,
            "stack": [str(frame) for frame in first.stack],
            "last_steps": msgspec.to_builtins(first.last_steps[-_SHOWN_STEPS:]),
        }
        what = f"{step_and_phase(first.step, first.phase)}, {what}"
        return self._finding(suspects, first.step, severity, what, advice, ends, evidence)

    def _without_cause(self, ends: dict[Rank, RankEnd]) -> Finding:
        """The ranks either lost a peer or were told to end."""
        states = self._states
        lost_peer = {rank: end for rank, end in ends.items() if end.cause == "exception"}
        terminated = {rank: end for rank, end in ends.items() if rank not in lost_peer}
        first = min(ends.values(), key=_order)
        left = states.gone() - ends.keys()
        # A launcher ends the other ranks when one exits with an error.
        told_first = {
            rank: end
            for rank, end in terminated.items()
            if rank in states.signalled and not states.signalled[rank].follows_an_exit
        }
        if (told_first or is_terminated(first)) and not left:
            return self._first_of(told_first or terminated, ends)
        running = states.last_seen_s.keys() - states.gone()
        if left:
            suspects, what = left, "exited while the others were still training"
            advice = "Check that every rank gets the same number of batches, and look at its last output."
        elif suspects := states.never_seen() or running or set(terminated):
            what, advice = "did not answer its peers", "Look at its last output, and at its node."
        else:
            return self._mismatch(ends) or self._first_of(lost_peer, ends)
        evidence = {"cause": "inferred", "detail": first.detail}
        what = f"step {first.step}, {what}"
        return self._finding(in_order(suspects), first.step, "warning", what, advice, ends, evidence)

    def _finding(
        self,
        suspects: list[Rank],
        step: int,
        severity: Severity,
        what: str,
        advice: str,
        ends: dict[Rank, RankEnd],
        evidence: Mapping[str, object],
    ) -> Finding:
        followers = in_order(ends.keys() - set(suspects))
        followed = f" R{self._states.describe(followers)[1:]} then failed too." if followers else ""
        self._latest = Finding(
            id=f"{step} {suspects}",
            kind="rank_failure",
            severity=severity,
            step=step,
            ranks=known(*suspects),
            message=f"{self._states.describe(suspects)}, {what.rstrip('.')}.{followed} {advice}".strip(),
            evidence={**evidence, "followed_by": known(*followers)},
        )
        return self._latest


def _is_cause(end: RankEnd) -> bool:
    return end.out_of_memory or not (is_terminated(end) or end.lost_a_peer)


def _order(end: RankEnd) -> tuple[bool, int, int]:
    """What is known to be a fault goes before what may be a launcher's clean-up. Peers of a rank that died
    unseen went on until they needed it, so its last progress is the earliest."""
    if end.cause == "unknown" and not end.out_of_memory:
        return True, end.time_ns or 0, end.last_progress_ns
    return False, end.time_ns or end.last_progress_ns, end.last_progress_ns


def _is_together(first: RankEnd, other: RankEnd) -> bool:
    if (first.cause, first.detail) != (other.cause, other.detail):
        return False
    if first.cause == "exception":
        return first.step == other.step
    if first.time_ns and other.time_ns:
        return abs(first.time_ns - other.time_ns) < TOGETHER_NS
    return (_place(first), first.time_ns) == (_place(other), other.time_ns)


def _place(end: RankEnd) -> tuple[int, str, bool]:
    """A rank is in no phase both before its step's first one and after a backward that has failed."""
    has_begun = bool(end.last_steps) and end.last_progress_ns > end.last_steps[-1].end_ns
    return end.step, end.phase, has_begun


def _account(end: RankEnd) -> tuple[str, str]:
    where = source_line(end.stack)
    if end.cause == "exception":
        if end.out_of_memory:
            return f"ran out of memory{where}: {end.detail}", "Lower the batch size, or look for a leak."
        return f"raised an exception{where}: {end.detail}", ""
    if end.out_of_memory:
        advice = "Ask for more host memory, or use fewer data workers."
        return "was killed by the kernel (SIGKILL) for running out of memory", advice
    if is_terminated(end):
        return (
            f"was ended by {end.detail}",
            "The rest of the job was not told to stop, so look for what sent it on that node.",
        )
    if end.cause == "signal":
        return f"was killed by {end.detail}{where}", "Look at its last output, and at the node's kernel log."
    if end.cause == "exit":
        return f"left with status {end.detail} without shutting Python down", "Look at its last output."
    return "was killed or left abruptly (SIGKILL, SIGTERM or os._exit)", "Its launcher has the exit status."
