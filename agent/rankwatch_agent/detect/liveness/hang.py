"""Decides whether paused ranks are a hang, and which of them the others wait for."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec

from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.liveness import EVALUATION, Collective, RankPause
from rankwatch_agent.detect.job import in_order, known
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

_COMPILER = re.compile(
    r"/torch/_dynamo/convert_frame|/torch/_inductor/compile_|cpp_extension|/jax/_src/compiler"
)
_KERNEL_BUILD = re.compile(r"/triton/(compiler|runtime/autotuner)|/torch/_inductor/(async_compile|codecache)")
_SAVER = re.compile(r"/torch/serialization|/torch/distributed/checkpoint/|/safetensors/|/orbax/")
_SAVING = re.compile(r"(^|_)(save|upload)(?!_for_)(_|$)|(write|store)_checkpoint")
_DEBUGGER = re.compile(r"/(bdb|pdb)\.py$|/(debugpy|pydevd)")
_C10D = "/torch/distributed/distributed_c10d.py"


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
        awaited = [pause for pause in pauses if not _waits(pause)]
        is_stopped = [pause.state == "stopped" for pause in pauses]
        if all(is_stopped) or any(_DEBUGGER.search(frame.file) for pause in awaited for frame in pause.stack):
            return float("inf") if not others_step else UNCLEAR_PATIENCE * limit_s
        patience_s = limit_s
        if not any(is_stopped) and any(map(_work, awaited)):
            patience_s = LONG_WORK_S
        between_steps = len(awaited) == len(pauses) and all(
            pause.phase in ("", EVALUATION) for pause in pauses
        )
        has_set_limit = self._states.job.world_size == 1 and not any(pause.limit_is_auto for pause in pauses)
        if others_step or (between_steps and not has_set_limit and not any(is_stopped)):
            patience_s = max(patience_s, UNCLEAR_PATIENCE * limit_s)
        timeouts = [
            pause.collective_timeout_s for pause in pauses if _waits(pause) and pause.collective_timeout_s
        ]
        return min(patience_s, _TIMEOUT_SHARE * min(timeouts)) if timeouts else patience_s

    def _verdict(
        self, paused: dict[Rank, RankPause], lost: set[Rank], others_step: bool, idle_s: float
    ) -> _Verdict | None:
        states = self._states
        waiting = {rank for rank, pause in paused.items() if _waits(pause)}
        if stopped := [rank for rank, pause in paused.items() if pause.state == "stopped"]:
            what = (
                f"{_place(paused[stopped[0]])}, has been stopped by a signal or a debugger for {idle_s:.0f} s"
            )
            return _Verdict(stopped, "critical", what, "Send it SIGCONT, or restart the job.")
        if awaited := paused.keys() - waiting:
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
        if len(groups) == 1 and (unwatched := states.never_seen()):
            what = f", never reported here, and the watched ranks have waited for {idle_s:.0f} s"
            return _Verdict(
                list(unwatched),
                "warning",
                what,
                "Check that its node is up, and that RANKWATCH=1 is set there.",
            )
        return _deadlock(paused, groups, idle_s)

    def _finding(self, verdict: _Verdict, paused: dict[Rank, RankPause], idle_s: float) -> Finding:
        suspects = in_order(verdict.suspects)
        groups = grouped(paused, lambda pause: (_position(pause), pause.step, pause.phase, pause.state))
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
            verb = ("waits" if is_one else "wait") if _waits(pause) else "stands" if is_one else "stand"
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
    if work := _work(pause):
        what = f"{_place(pause)}, has been {work} for {idle_s:.0f} s{source_line(pause.stack)}"
        advice = "If that is normal, raise the process group's timeout and RANKWATCH_HANG_SECONDS."
        return _Verdict(suspects, "warning", what, advice)
    what = f"{_place(pause)}, has made no progress for {idle_s:.0f} s{source_line(pause.stack)}"
    if pause.state == "silent":
        what += "; it holds the GIL"
    fetching = (
        stack for stack in pause.worker_stacks if any("_utils/fetch" in frame.file for frame in stack)
    )
    if stack := next(fetching, None):
        what += f"; its data worker is{source_line(stack)}"
    is_certain = bool(waiting) and pause.phase not in ("", EVALUATION)
    advice = "If such a pause is normal, raise RANKWATCH_HANG_SECONDS."
    return _Verdict(suspects, "critical" if is_certain else "warning", what, advice)


def _deadlock(paused: dict[Rank, RankPause], groups: list[list[Rank]], idle_s: float) -> _Verdict:
    """Every rank waits in a collective."""
    suspects = _out_of_step(paused) or outliers(groups)
    suspects = in_order(suspects)
    pause = paused[suspects[0]]
    what = f"{_place(pause)}, has waited for {idle_s:.0f} s{_collective(pause)}{source_line(pause.stack)}"
    if len(groups) == 1 and len(suspects) == len(paused):
        advice = "Every rank has joined the same collective, so check the network and the devices."
        return _Verdict(suspects, "warning", what, advice)
    return _Verdict(suspects, "critical", what, MISMATCH_ADVICE)


def _out_of_step(paused: dict[Rank, RankPause]) -> list[Rank]:
    """The minority in any process group whose members are at different collectives."""
    members: dict[str, dict[Collective, list[Rank]]] = defaultdict(lambda: defaultdict(list))
    for rank, pause in paused.items():
        for place in pause.collectives:
            if not place.group.endswith("p2p"):
                members[place.group][place].append(rank)
    suspects: set[Rank] = set()
    for places in members.values():
        if len(places) > 1 and not all(place.finished for place in places):
            suspects.update(outliers(sorted(places.values(), key=len, reverse=True)))
    return list(suspects)


def _position(pause: RankPause) -> Hashable:
    return tuple((frame.file, frame.line) for frame in pause.stack)


def _site(pause: RankPause) -> Hashable:
    """What a message says of where a rank is."""
    return pause.step, pause.phase, _collective(pause), source_line(pause.stack)


def _pending(pause: RankPause) -> Collective | None:
    return next((place for place in pause.collectives if not place.finished), None)


def _waits(pause: RankPause) -> bool:
    """Gloo's sends and receives are not in the flight recorder, so the stack counts too."""
    in_c10d = any(frame.file.endswith(_C10D) for frame in pause.stack[:1])
    return pause.state == "still" and (in_c10d or _pending(pause) is not None) and not _is_compiling(pause)


def _is_compiling(pause: RankPause) -> bool:
    return any(_COMPILER.search(frame.file) or _KERNEL_BUILD.search(frame.file) for frame in pause.stack)


def _work(pause: RankPause) -> str | None:
    if _is_compiling(pause):
        return "compiling"
    saves = (_SAVER.search(frame.file) or _SAVING.search(frame.function) for frame in pause.stack)
    if pause.phase in (SAVE, LOAD) or (pause.phase in ("", EVALUATION) and any(saves)):
        return "loading" if pause.phase == LOAD else "saving"
    return "busy outside training" if pause.state == "moving" else None


def _place(pause: RankPause) -> str:
    return f", {step_and_phase(pause.step, pause.phase)}"


def _collective(pause: RankPause) -> str:
    pending = _pending(pause)
    return f" on {pending.name} number {pending.number}" if pending else ""


def _evidence(ranks: list[Rank], pause: RankPause) -> dict[str, Any]:
    return {
        "ranks": known(*ranks),
        "step": pause.step,
        "phase": pause.phase,
        "state": "waiting" if _waits(pause) else pause.state,
        "stack": [str(frame) for frame in pause.stack],
        "collectives": msgspec.to_builtins(pause.collectives),
    }
