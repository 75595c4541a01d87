"""One training of an attempt: its own detectors, and when one of its steps can be judged."""

from collections import defaultdict, deque
from collections.abc import Iterable

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Record
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.save_checks import SaveChecks

# How long a step waits for a rank that is late, lost or not watched.
GRACE_S = 15.0


class Panel:
    """Detectors that share one view of the job."""

    def __init__(self, job: Job, kinds: Iterable[type[Detector]]) -> None:
        self.job = job
        self.detectors = [kind(job) for kind in kinds]
        self.by_record: dict[type[Record], list[Detector]] = defaultdict(list)
        for detector in self.detectors:
            for wanted in detector.wants:
                self.by_record[wanted].append(detector)


class Training(Panel):
    def __init__(self, job: Job, kinds: Iterable[type[Detector]], save_patience_s: float) -> None:
        super().__init__(job, kinds)
        self.settled_step = self.newest_step = -1
        self.save_checks = SaveChecks(save_patience_s)
        # The ranks that have gone on to another training. They may come back.
        self.left: set[int | None] = set()
        self.last_seen_s = 0.0
        # Its detectors have finished, and no record has come since.
        self.is_dormant = False
        self.held: list[tuple[float, Finding]] = []
        self._first_seen: deque[tuple[float, int]] = deque()
        self._overdue_step = -1

    def note_step(self, rank: int | None, step: int, now_s: float) -> None:
        previous = self.job.latest.get(rank)
        if previous and step < previous.step and step < self.newest_step:
            # A framework started its count again.
            self._first_seen.clear()
            self.newest_step = self._overdue_step = step - 1
        if step > self.newest_step:
            self.newest_step = step
            self._first_seen.append((now_s, step))

    def is_deserted(self, ranks: int) -> bool:
        return bool(self.left) and len(self.left | self.job.exited) >= ranks

    def due_step(self, now_s: float, ranks: int, up_to: int | None) -> int:
        while self._first_seen and now_s - self._first_seen[0][0] > GRACE_S:
            self._overdue_step = self._first_seen.popleft()[1]
        job, anyway = self.job, max(self._overdue_step, self.save_checks.due_step(now_s))
        if self.is_deserted(ranks):
            reported = self.newest_step
        elif len(job.latest.keys() | job.exited) < max(ranks, 1):
            return anyway
        else:
            running = (record.step for rank, record in job.latest.items() if rank not in job.exited)
            reported = min(running, default=self.newest_step + 1)
        return max(anyway, reported if up_to is None else min(reported, up_to))

    def release(self, now_s: float) -> list[Finding]:
        """The held findings whose step is settled or overdue."""
        held, self.held, due = self.held, [], []
        for since_s, finding in held:
            if finding.step is None or finding.step <= self.settled_step or now_s - since_s > GRACE_S:
                due.append(finding)
            else:
                self.held.append((since_s, finding))
        return due
