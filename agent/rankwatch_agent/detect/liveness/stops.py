"""Ends that somebody asked for: a signal to the whole job, or our own halt."""

import re
import signal

from msgspec.structs import replace

from rankwatch.schema.findings import Finding
from rankwatch.schema.liveness import STOP_SIGNALS, RankEnd
from rankwatch_agent.detect.liveness.rank_states import Rank, RankStates

# Ends closer together than this are in no order.
TOGETHER_NS = 20_000_000

# What a handler passes to `os._exit`, as a shell would report the signal.
_SIGNAL_OF_STATUS = {str(128 + signal.Signals[name]): name for name in STOP_SIGNALS}
# What a handler raises, and what a loader raises when the signal has ended its workers.
_RAISED_ON_SIGNAL = re.compile(
    r"sig(nal|term|int|hup)|interrupt|preempt|terminat|shut ?down|requeue|exited unexpectedly"
    r"|^(EOF|BrokenPipe|ConnectionReset|ConnectionRefused)Error",
    re.IGNORECASE,
)


def is_terminated(end: RankEnd) -> bool:
    return end.cause == "signal" and end.detail in STOP_SIGNALS


def as_asked(states: RankStates, rank: Rank) -> RankEnd:
    """The rank's end, put down to the stop signal if it follows from one. A crash while saving does not."""
    end, told = states.ended[rank], states.signalled.get(rank)
    name = _SIGNAL_OF_STATUS.get(end.detail) if end.cause == "exit" else None
    if told and (
        end.cause in ("exit", "unknown")
        or end.detail == "SIGKILL"
        or (end.cause == "exception" and _RAISED_ON_SIGNAL.search(end.detail))
    ):
        name = told.name
    return replace(end, cause="signal", detail=name) if name and not end.out_of_memory else end


def whole_job_signal(states: RankStates) -> str | None:
    """The signal that every rank got from outside, and not from a launcher that cleans up after a death."""
    first_end_ns: dict[str, int] = {}
    for rank, end in states.ended.items():
        if end.time_ns:
            node = states.nodes[rank]
            first_end_ns[node] = min(end.time_ns, first_end_ns.get(node, end.time_ns))
    name = None
    for rank, node in states.nodes.items():
        if told := states.signalled.get(rank):
            if told.follows_an_exit:
                return None
            name = told.name
        elif rank in states.ended:
            end = as_asked(states, rank)
            if end.time_ns and end.time_ns - first_end_ns[node] >= TOGETHER_NS:
                return None
            if is_terminated(end):
                name = end.detail
            # Before Linux 6.15 the launcher may have collected the status first.
            elif end.cause != "unknown":
                return None
        elif rank is not None:
            return None
    return name


def stop_finding(states: RankStates, name: str) -> Finding:
    steps = [end.step for end in states.ended.values()] + [told.step for told in states.signalled.values()]
    killed = any(end.detail == "SIGKILL" for end in states.ended.values())
    then = " SIGKILL followed, so a save that was under way may be incomplete." if killed else ""
    return Finding(
        kind="rank_failure",
        severity="info",
        step=min(steps),
        message=f"step {min(steps)}, the whole job was told to stop by {name}, as on a cancel, a time limit"
        f" or a preemption. No rank is at fault.{then}",
        evidence={"cause": "stopped", "detail": name, "followed_by": []},
    )
