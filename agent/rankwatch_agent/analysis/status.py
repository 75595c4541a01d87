"""Where a run's ranks stand now. It reads only what is new each time, so it can follow a live run."""

import time
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

import msgspec

from rankwatch.liveness.stacks import users_frame
from rankwatch.schema.findings import Finding
from rankwatch.schema.liveness import RankEnd, RankPause, RankResumed
from rankwatch.schema.records import RankExit, RankInfo, Record, Source
from rankwatch.schema.steps import DATA, StepRecord
from rankwatch_agent.analysis.goodput import Goodput, Ledger
from rankwatch_agent.analysis.vitals import Vitals, VitalsReader
from rankwatch_agent.store.run_folder import Run

# lost: its agent has stopped, and did not see how it ended.
State = Literal["running", "paused", "stopped", "failed", "exited", "lost"]

_RECENT_STEPS = 20


class RankStatus(msgspec.Struct):
    rank: int | None
    host: str
    state: State
    # The latest finished step.
    step: int | None
    loss: float | None
    # Medians of the latest steps. `own_seconds` is the part before the gradients are reduced.
    step_seconds: float | None
    own_seconds: float | None
    input_seconds: float | None
    seconds_since_step: float | None
    # Where it is paused, or how it failed.
    detail: str


@dataclass(frozen=True)
class Status:
    run: str
    live: bool
    attempt: int
    ranks: list[RankStatus]
    goodput: Goodput | None
    findings: list[Finding]
    # The one under way.
    training: int = 0
    # Why the record is incomplete.
    gaps: list[str] = field(default_factory=list)
    vitals: Vitals | None = None


@dataclass
class _Rank:
    host: str
    steps: deque[StepRecord] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    news: RankPause | RankEnd | RankExit | None = None

    def add(self, record: Record) -> None:
        if isinstance(record, RankInfo):
            self.host = record.host
        elif isinstance(record, StepRecord):
            self.steps.append(record)
        elif isinstance(record, RankEnd):
            self.news = record
        elif isinstance(record, RankPause | RankExit | RankResumed) and not isinstance(
            self.news, RankEnd | RankExit
        ):
            self.news = None if isinstance(record, RankResumed) else record

    def status(self, rank: int | None, live: bool) -> RankStatus:
        steps, last = self.steps, self.steps[-1] if self.steps else None
        # A rank that was killed has finished more steps than it could send.
        kept = self.news.last_steps[-1:] if isinstance(self.news, RankEnd) else []
        state, detail = self._state(live)
        return RankStatus(
            rank=rank,
            host=self.host,
            state=state,
            step=kept[0].step if kept else last.step if last else None,
            loss=last.loss if last else None,
            step_seconds=_typical([(step.end_ns - step.start_ns) / 1e9 for step in steps]),
            own_seconds=_typical([step.local_seconds for step in steps]),
            input_seconds=_typical([step.seconds.get(DATA) for step in steps]),
            seconds_since_step=max(time.time() - last.end_ns / 1e9, 0.0) if last and live else None,
            detail=detail,
        )

    def _state(self, live: bool) -> tuple[State, str]:
        news = self.news
        if isinstance(news, RankExit) or (isinstance(news, RankEnd) and news.is_clean):
            return "exited", ""
        if isinstance(news, RankEnd):
            return "failed", f"status {news.detail}" if news.cause == "exit" else news.detail
        if not live:
            return "lost", ""
        if news is None:
            return "running", ""
        place = users_frame(news.stack)
        detail = " at ".join(filter(None, (news.phase, str(place or ""))))
        return (
            "stopped" if news.state == "stopped" else "running" if news.state == "moving" else "paused",
            detail,
        )


class StatusReader:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._follower = run.follow(*Ledger.wants, *VitalsReader.wants, RankResumed)
        self._ledger = Ledger()
        self._vitals = VitalsReader()
        self._attempt = self._training = 0
        self._ranks: dict[int | None, _Rank] = {}

    def read(self) -> Status:
        # Asked first, so that a run that is over has been read to its end.
        live = self._run.live
        for source, record in self._follower.read():
            self._add(source, record)
        ranks = sorted(self._ranks.items(), key=lambda item: -1 if item[0] is None else item[0])
        return Status(
            run=self._run.name,
            live=live,
            attempt=self._attempt,
            ranks=[rank.status(number, live) for number, rank in ranks],
            goodput=self._ledger.result(),
            findings=self._run.findings(),
            training=self._training,
            gaps=list(dict.fromkeys(gap.why for gap in self._run.gaps())),
            vitals=self._vitals.result(),
        )

    def _add(self, source: Source, record: Record) -> None:
        self._ledger.add(source, record)
        self._vitals.add(source, record)
        if source.attempt > self._attempt:
            self._attempt, self._ranks = source.attempt, {}
        if source.attempt == self._attempt and isinstance(record, StepRecord):
            self._training = source.training
        is_rank = source.rank is not None or isinstance(record, RankInfo) or None in self._ranks
        if source.attempt == self._attempt and is_rank:
            if source.rank not in self._ranks:
                self._ranks[source.rank] = _Rank(source.node)
            self._ranks[source.rank].add(record)


def _typical(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
