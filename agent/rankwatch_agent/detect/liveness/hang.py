"""Decides whether paused ranks are a hang, and which of them the others wait for."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.liveness import JOINING, Collective, RankPause
from rankwatch_agent.detect.job import in_order, known
from rankwatch_agent.detect.liveness.doing import OUTSIDE_STEPS, is_debugged, pending, waits, work
from rankwatch_agent.detect.liveness.rank_states import (
    MISMATCH_ADVICE,
    Rank,
    RankStates,
    grouped,
    outliers,
    source_line,
    step_and_phase,
)
from rankwatch_agent.detect.liveness.stops import whole_job_signal

# For a rank that is visibly at work.
LONG_WORK_S = 1800.0
# Times the limit, for a pause that holds no other rank up and may be meant.
UNCLEAR_PATIENCE = 10
# A rank's records may be this much later than its peers'.
_LATE_S = 10.0
_TIMEOUT_SHARE = 0.8
_MAX_GROUPS = 16
_SHOWN_SUSPECT_GROUPS = 3


class _Verdict(NamedTuple):
    suspects: list[Rank]
    severity: Severity
    # Follows "rank 1 (node-a)".
    what: str
    advice: str


class Hang:
    def __init__(self, states: RankStates) -> None:
        self._states = states
        # Rank -> the step on which it hung, while the hang lasts.
        self._reported: dict[Rank, int] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._reported)

    def note_step(self, rank: Rank, step: int) -> None:
        """A collective that times out also moves a rank on, so only a finished step ends a hang."""
        if rank in self._reported and step >= self._reported[rank]:
            # The others' news may come later. One that still stands is reported again.
            for other in self._reported:
                self._states.paused.pop(other, None)
            self._reported = {}

    def judge(self, now_s: float) -> Finding | None:
        states = self._states
        if self._reported or not states.paused:
            return None
        # Peers may wait for a rank that left on request.
        if states.gone() and (states.halted_ns or whole_job_signal(states)):
            return None
        limit_s = max(pause.limit_s for pause in states.paused.values())
        silent = {
            rank
            for rank, last_seen_s in states.last_seen_s.items()
            if now_s - last_seen_s > limit_s + _LATE_S
        }
        # A pause whose reports ended early is of a node that has gone.
        paused = {
            rank: pause
            for rank, pause in states.paused.items()
            if pause.idle_s >= limit_s or rank not in silent
        }
        others = states.last_seen_s.keys() - paused.keys() - states.gone()
        lost, stepping = others & silent, others - silent
        idle_s = min((pause.idle_s for pause in paused.values()), default=0.0)
        # A rank that has not said a word yet may be about to.
        if idle_s < limit_s + (_LATE_S if states.never_seen() else 0):
            return None
        if idle_s < self._patience_s(paused, limit_s, bool(stepping)):
            return None
        if not (verdict := self._verdict(paused, lost, bool(stepping), idle_s)):
            return None
        self._reported = {rank: pause.step for rank, pause in paused.items()}
        return self._finding(verdict, paused, idle_s)

    def _patience_s(self, paused: dict[Rank, RankPause], limit_s: float, others_step: bool) -> float:
        pauses = paused.values()
        awaited = [pause for pause in pauses if not waits(pause)]
        is_stopped = [pause.state == "stopped" for pause in pauses]
        if all(is_stopped) or any(map(is_debugged, awaited)):
            return float("inf") if not others_step else UNCLEAR_PATIENCE * limit_s
        patience_s = limit_s
        if not any(is_stopped) and any(map(work, awaited)):
            patience_s = LONG_WORK_S
        between_steps = len(awaited) == len(pauses) and all(
            pause.phase in OUTSIDE_STEPS and not _gpu(pause) for pause in pauses
        )
        has_set_limit = self._states.job.world_size == 1 and not any(pause.limit_is_auto for pause in pauses)
        if others_step or (between_steps and not has_set_limit and not any(is_stopped)):
            patience_s = max(patience_s, UNCLEAR_PATIENCE * limit_s)
        timeouts = [
            pause.collective_timeout_s for pause in pauses if waits(pause) and pause.collective_timeout_s
        ]
        return min(patience_s, _TIMEOUT_SHARE * min(timeouts)) if timeouts else patience_s

    def _verdict(
        self, paused: dict[Rank, RankPause], lost: set[Rank], others_step: bool, idle_s: float
    ) -> _Verdict | None:
        states = self._states
        waiting = {rank for rank, pause in paused.items() if waits(pause)}
        if stopped := [rank for rank, pause in paused.items() if pause.state == "stopped"]:
            what = (
                f"{_place(paused[stopped[0]])}, has been stopped by a signal or a debugger for {idle_s:.0f} s"
            )
            return _Verdict(stopped, "critical", what, "Send it SIGCONT, or restart the job.")
        awaited = paused.keys() - waiting
        # Where no flight recorder shows it, a host whose GPU has work left may still be waiting for a peer.
        all_are_here = not (others_step or lost or states.gone())
        is_on_gpus = all(_gpu(paused[rank]) for rank in awaited)
        if all_are_here and is_on_gpus and (behind := _stuck_gpu(paused, idle_s)):
            return behind
        if awaited:
            groups = grouped({rank: paused[rank] for rank in awaited}, _position)
            return _stuck(outliers(groups), paused, waiting, idle_s)
        if others_step:
            return None
        if gone := states.gone():
            # A rank that has died is reported as such, and the hang becomes its symptom.
            what = f", has ended, and others have waited for it for {idle_s:.0f} s"
            return _Verdict(
                list(gone), "critical", what, "Check that every rank gets the same number of batches."
            )
        if lost:
            what = f", has not been heard from for {idle_s:.0f} s, nor has its agent"
            return _Verdict(list(lost), "warning", what, "Check that the node and its network are up.")
        groups = grouped(paused, _position)
        if any(pause.phase == JOINING for pause in paused.values()):
            return self._not_joined(paused, idle_s)
        if len(groups) == 1 and (unwatched := states.never_seen()):
            what = f", never reported here, and the watched ranks have waited for {idle_s:.0f} s"
            return _Verdict(
                list(unwatched),
                "warning",
                what,
                "Check that its node is up, and that RANKWATCH=1 is set there.",
            )
        return _deadlock(paused, groups, idle_s)

    def _not_joined(self, paused: dict[Rank, RankPause], idle_s: float) -> _Verdict:
        """With no process group, nodes do not know of each other, so only this one's ranks are judged."""
        states = self._states
        missing = states.never_seen()
        for rank, info in states.job.ranks.items():
            if rank is not None and info.local_rank is not None and info.local_world_size:
                first = rank - info.local_rank
                missing &= {*range(first, first + info.local_world_size)}
        if missing:
            what = f", has not called init_process_group, where others have waited for {idle_s:.0f} s"
            return _Verdict(
                list(missing), "warning", what, "Look at its last output, and check that it was started."
            )
        what = f", has waited in init_process_group for {idle_s:.0f} s"
        advice = "Check that every node has started, and agrees on MASTER_ADDR, MASTER_PORT and WORLD_SIZE."
        return _Verdict(list(paused), "warning", what, advice)

    def _finding(self, verdict: _Verdict, paused: dict[Rank, RankPause], idle_s: float) -> Finding:
        suspects = in_order(verdict.suspects)
        groups = grouped(
            paused, lambda pause: (_position(pause), pause.step, pause.phase, pause.state, pause.device)
        )
        # The verdict's words fit only the suspects that stand where the first one does.
        first = paused.get(verdict.suspects[0])
        alike = [
            rank
            for rank in suspects
            if rank not in paused or not first or _site(paused[rank]) == _site(first)
        ]
        others = grouped({rank: paused[rank] for rank in suspects if rank not in alike}, _site)
        peers = grouped({rank: pause for rank, pause in paused.items() if rank not in suspects}, _site)
        sentences = [f"{self._states.describe(alike)}{verdict.what}."]
        for ranks in others[:_SHOWN_SUSPECT_GROUPS] + peers[:2]:
            pause, is_one = paused[ranks[0]], len(ranks) == 1
            verb = ("waits" if is_one else "wait") if waits(pause) else "stands" if is_one else "stand"
            who = self._states.describe(ranks)
            where = f"{_collective(pause)}{source_line(pause.stack)}"
            sentences.append(f"R{who[1:]} {verb} in {step_and_phase(pause.step, pause.phase)}{where}.")
        if unshown := [rank for ranks in others[_SHOWN_SUSPECT_GROUPS:] for rank in ranks]:
            sentences.append(f"Elsewhere: {self._states.describe(in_order(unshown))}.")
        step = paused.get(suspects[0], paused[groups[0][0]]).step
        return Finding(
            # The message has the seconds in it, so an agent that replaces this one would word it anew.
            id=f"hang-{verdict.severity}-{step}",
            kind="hang",
            severity=verdict.severity,
            step=step,
            ranks=known(*suspects),
            message=" ".join([*sentences, verdict.advice]),
            evidence={
                "idle_seconds": round(idle_s, 1),
                "groups": [
                    _evidence(ranks, paused[ranks[0]])
                    for ranks in sorted(groups, key=lambda ranks: ranks[0] not in suspects)[:_MAX_GROUPS]
                ],
            },
        )


def _stuck(
    suspects: list[Rank], paused: dict[Rank, RankPause], waiting: set[Rank], idle_s: float
) -> _Verdict:
    pause = paused[suspects[0]]
    if busy := work(pause):
        what = f"{_place(pause)}, has been {busy} for {idle_s:.0f} s{source_line(pause.stack)}"
        advice = "If that is normal, raise the process group's timeout and RANKWATCH_HANG_SECONDS."
        return _Verdict(suspects, "warning", what, advice)
    what = f"{_place(pause)}, has made no progress for {idle_s:.0f} s{source_line(pause.stack)}"
    if pause.state == "silent":
        what += "; it holds the GIL"
    elif place := _gpu(pause):
        what += f"; its GPU has work left{place}"
    fetching = (
        stack for stack in pause.worker_stacks if any("_utils/fetch" in frame.file for frame in stack)
    )
    if stack := next(fetching, None):
        what += f"; its data worker is{source_line(stack)}"
    is_certain = bool(waiting) and pause.phase not in OUTSIDE_STEPS
    advice = "If such a pause is normal, raise RANKWATCH_HANG_SECONDS."
    return _Verdict(suspects, "critical" if is_certain else "warning", what, advice)


def _stuck_gpu(paused: dict[Rank, RankPause], idle_s: float) -> _Verdict | None:
    # Hosts run ahead of their GPUs, so ranks differ in what they have queued without any mismatch.
    conflicts = any(sum(not place.finished for place in group) > 1 for group in _places_by_group(paused))
    if conflicts or not (behind := _furthest_behind(paused)):
        return None
    what = f"{_place(paused[behind[0]])}, has a GPU that is behind all others{_gpu(paused[behind[0]])}"
    advice = f"It has not moved for {idle_s:.0f} s: look for a kernel that never ends, or a failed device."
    return _Verdict(behind, "critical", what, advice)


def _deadlock(paused: dict[Rank, RankPause], groups: list[list[Rank]], idle_s: float) -> _Verdict:
    """Every rank waits in a collective."""
    suspects = _out_of_step(_places_by_group(paused))
    agree = not suspects and all(
        pause.state == "silent" or _in_shared_collective(pause) for pause in paused.values()
    )
    is_mismatch = bool(suspects) or (len(groups) > 1 and not agree)
    suspects = in_order((suspects or outliers(groups)) if is_mismatch else paused)
    pause = paused[suspects[0]]
    what = f"{_place(pause)}, has waited for {idle_s:.0f} s{_collective(pause)}{source_line(pause.stack)}"
    if is_mismatch:
        return _Verdict(suspects, "critical", what, MISMATCH_ADVICE)
    if any(pause.state == "silent" for pause in paused.values()):
        advice = "Some wait inside a kernel launch and cannot say how far their GPU is: check the devices."
    else:
        advice = "Every rank has joined the same collective, so check the network and the devices."
    return _Verdict(suspects, "warning", what, advice)


def _in_shared_collective(pause: RankPause) -> bool:
    place = pending(pause)
    return place is not None and not place.group.endswith("p2p")


def _furthest_behind(paused: dict[Rank, RankPause]) -> list[Rank]:
    """The ranks whose GPU has work left and is behind another's. Pipeline stages differ by nature."""
    if any(place.group.endswith("p2p") for pause in paused.values() for place in pause.collectives):
        return []
    devices = {rank: pause.device for rank, pause in paused.items() if pause.device}
    reached = {rank: (device.step, device.index) for rank, device in devices.items()}
    if len(set(reached.values())) < 2:
        return []
    least = min(reached.values())
    return in_order(rank for rank, place in reached.items() if place == least and devices[rank].is_busy)


def _places_by_group(paused: dict[Rank, RankPause]) -> list[dict[Collective, list[Rank]]]:
    members: dict[str, dict[Collective, list[Rank]]] = defaultdict(lambda: defaultdict(list))
    for rank, pause in paused.items():
        for place in pause.collectives:
            if not place.group.endswith("p2p"):
                members[place.group][place].append(rank)
    return list(members.values())


def _out_of_step(groups: list[dict[Collective, list[Rank]]]) -> list[Rank]:
    """The minority in any process group whose members are at different collectives."""
    suspects: set[Rank] = set()
    for places in groups:
        if len(places) > 1 and not all(place.finished for place in places):
            suspects.update(outliers(sorted(places.values(), key=len, reverse=True)))
    return list(suspects)


def _gpu(pause: RankPause) -> str:
    device = pause.device
    return f" (it is in {step_and_phase(device.step, device.phase)})" if device and device.is_busy else ""


def _position(pause: RankPause) -> Hashable:
    return tuple((frame.file, frame.line) for frame in pause.stack)


def _site(pause: RankPause) -> Hashable:
    """What a message says of where a rank is."""
    return pause.step, pause.phase, _collective(pause), source_line(pause.stack)


def _place(pause: RankPause) -> str:
    return f", {step_and_phase(pause.step, pause.phase)}"


def _collective(pause: RankPause) -> str:
    place = pending(pause)
    return f" on {place.name} number {place.number}" if place else ""


def _evidence(ranks: list[Rank], pause: RankPause) -> dict[str, Any]:
    return {
        "ranks": known(*ranks),
        "step": pause.step,
        "phase": pause.phase,
        "state": "waiting" if waits(pause) else pause.state,
        "stack": [str(frame) for frame in pause.stack],
        "collectives": msgspec.to_builtins(pause.collectives),
        **({"device": msgspec.to_builtins(pause.device)} if pause.device else {}),
    }
