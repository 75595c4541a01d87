"""What is known of each rank: at work, paused, ended, or not heard from."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from rankwatch.liveness.stacks import users_frame
from rankwatch.schema.hardware import DeviceError
from rankwatch.schema.liveness import JOINING, START_UP, Frame, RankEnd, RankPause, RankSignal
from rankwatch.schema.records import Event, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.job import Job, in_order

Rank = int | None
T = TypeVar("T")

MISMATCH_ADVICE = "The ranks disagree on their collectives: look for a branch that only some of them take."
# A job that trains on for this many steps has survived a failure or a signal.
SURVIVED_STEPS = 100
_HALT_EVENT, _HALT_STATUS = "rankwatch.halted", "65"


class RankStates:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.paused: dict[Rank, RankPause] = {}
        self.ended: dict[Rank, RankEnd] = {}
        self.last_seen_s: dict[Rank, float] = {}
        self._just_seen: set[Rank] = set()
        self._instances: dict[Rank, str] = {}
        self.nodes: dict[Rank, str] = {}
        self.signalled: dict[Rank, RankSignal] = {}
        # When each rank that we halted said so, or ended.
        self.halted_ns: dict[Rank, int] = {}
        self.device_errors: dict[Rank, DeviceError] = {}

    def observe(self, source: Source, record: Record) -> None:
        rank = source.rank
        if isinstance(record, Event):
            if record.name == _HALT_EVENT:
                self.halted_ns.setdefault(rank, record.time_ns)
            return
        if isinstance(record, DeviceError):
            self.device_errors.setdefault(rank, record)
            return
        self._just_seen.add(rank)
        if isinstance(record, RankSignal):
            self.signalled.setdefault(rank, record)
        elif isinstance(record, StepRecord):
            if rank in self.signalled and record.step > self.signalled[rank].step + SURVIVED_STEPS:
                del self.signalled[rank]
            # An agent that replaces a dead one does not report the end of a pause that it never saw.
            if rank in self.paused and record.step >= self.paused[rank].step:
                del self.paused[rank]
        elif isinstance(record, RankPause):
            if rank not in self.ended and rank not in self.job.exited:
                self.paused[rank] = record
        elif not isinstance(record, RankInfo):
            self.paused.pop(rank, None)
        elif self._instances.setdefault(rank, record.instance_id) != record.instance_id:
            # A new process has taken the rank's place.
            self._instances[rank] = record.instance_id
            for known in (self.ended, self.signalled, self.halted_ns, self.device_errors):
                known.pop(rank, None)
        if isinstance(record, RankEnd):
            self.ended.setdefault(rank, record)
            if (record.cause, record.detail) == ("exit", _HALT_STATUS):
                self.halted_ns.setdefault(rank, record.time_ns or record.last_progress_ns)
        self.nodes[rank] = source.node

    def tick(self, now_s: float) -> None:
        self.last_seen_s.update(dict.fromkeys(self._just_seen, now_s))
        self._just_seen.clear()

    def gone(self) -> set[Rank]:
        return self.ended.keys() | self.job.exited

    def never_seen(self) -> set[Rank]:
        """Not watched, or dead before their first word."""
        expected: set[Rank] = set() if None in self.last_seen_s else {*range(self.job.world_size)}
        return expected - self.last_seen_s.keys()

    def describe(self, ranks: list[Rank]) -> str:
        who = self.job.describe(ranks)
        nameless = len(ranks) == 1 and ranks[0] not in self.job.ranks and ranks[0] in self.nodes
        return f"{who} ({self.nodes[ranks[0]]})" if nameless else who


def grouped(records: Mapping[Rank, T], key: Callable[[T], Hashable]) -> list[list[Rank]]:
    """Largest first."""
    groups = defaultdict(list)
    for rank in in_order(records):
        groups[key(records[rank])].append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def outliers(groups: list[list[Rank]]) -> list[Rank]:
    """Those outside the largest group; all, if no group is the largest."""
    has_majority = len(groups) > 1 and len(groups[0]) > len(groups[1])
    return [rank for ranks in reversed(groups[has_majority:]) for rank in ranks]


def source_line(stack: list[Frame]) -> str:
    """To go after a verb: " at train.py:14 in main (`loss.backward()`)"."""
    frame = users_frame(stack)
    return "" if frame is None else f" at {frame} (`{frame.code}`)" if frame.code else f" at {frame}"


def step_and_phase(step: int, phase: str) -> str:
    if phase in (JOINING, START_UP):
        return "the start-up before the first step"
    return f"step {step}, {phase} phase" if phase else f"step {step}"
