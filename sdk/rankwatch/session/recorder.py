"""The part of a session that probes record into, and its life from the first step to the exit."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rankwatch.export.queue import RecordQueue
from rankwatch.identity.placement import Identity
from rankwatch.identity.rank import Rank
from rankwatch.liveness.page import WORDS
from rankwatch.liveness.runtime import Runtime
from rankwatch.safety import guard
from rankwatch.safety.scrub import scrub, scrub_text
from rankwatch.safety.user_text import attributes_from, plain_name
from rankwatch.schema.findings import Finding
from rankwatch.schema.liveness import RankResumed
from rankwatch.schema.records import Coverage, Event, FrameworkInfo, RankExit, Record, Span
from rankwatch.session.coverage import CoverageLog
from rankwatch.session.probe import Group, Probe, Probes
from rankwatch.session.schedule import Schedule
from rankwatch.session.step import first_step
from rankwatch.session.tables import TableRecorder
from rankwatch.settings.core import BUDGET, INTERVAL, STRICT
from rankwatch.settings.load import Settings
from rankwatch.tensors import kernel_name
from rankwatch.tensors.watched import TensorSource

if TYPE_CHECKING:
    from rankwatch.export.exporter import Exporter

# These raise the plan at any severity.
_SUSPICIOUS_KINDS = ("spike", "hardware", "recompute_mismatch")


class Recorder:
    """Made in every process that imports a framework. It starts, with a thread and an agent, only when
    training does, so launchers and data workers never become ranks. Others read its fields, and change them
    only through its methods."""

    def __init__(self, settings: Settings) -> None:
        guard.set_strict(settings[STRICT])
        self.settings = settings
        self.schedule = Schedule(settings[INTERVAL], settings[BUDGET], self._backlog_bytes)
        self.coverage = CoverageLog()
        self.queue = RecordQueue()
        self.tables = TableRecorder(self.queue, self.coverage, self.schedule)
        self.rank = Rank(kernel_name)
        self.source = TensorSource()
        self.runtime = Runtime()
        self.step = first_step()
        # Of the process, and of the training under way.
        self.steps_done = self.steps_in_training = 0
        self.training = 0
        self.is_open = True
        self.wants_batches = True
        # The words of the progress page. A list stands in until there is one.
        self.progress: memoryview | list[int] = [0] * WORDS
        self.exporter: Exporter | None = None
        self._probes = Probes(self.schedule.spent_s)
        self._open_phases: dict[str, int] = {}
        # Asked several times in each step, so it runs no Python code.
        self.in_phase: Callable[[str], bool] = self._open_phases.__contains__
        os.register_at_fork(after_in_child=self._forget_parent)

    @property
    def identity(self) -> Identity | None:
        """Known once the export thread has agreed on the run's name with the other ranks."""
        return self.exporter.identity if self.exporter else None

    def add_probes(self, group: Group, kinds: Iterable[type[Probe]]) -> None:
        for kind in kinds:
            if probe := guard.guarded(f"the {kind.name} probe")(kind)(self):
                self.add_probe(group, probe)

    def add_probe(self, group: Group, probe: Probe) -> None:
        self._probes.add(group, probe)

    def start(self) -> bool:
        """Become a rank, if this process is not one yet. Returns whether it is recording."""
        if self.exporter is None and self.is_open:
            # Stays closed if anything below fails.
            self.is_open = False
            guard.guarded("rankwatch")(self._start)()
        return self.is_open

    def _start(self) -> None:
        if not self.rank.locate():
            return
        from rankwatch.export.exporter import Exporter

        for problem in self.settings.problems:
            guard.warn_once(f"{problem}; the default is used")
        self.exporter = Exporter(self)
        self.is_open = True
        self.step.start_ns = time.time_ns()
        atexit.register(self.close)
        # A process that multiprocessing forked leaves through os._exit, past atexit.
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            multiprocessing_util.Finalize(None, self.close, exitpriority=-100)
        self._probes.call_untimed("start")
        self._probes.call("step_begin", self.step)
        self.exporter.start()

    def _forget_parent(self) -> None:
        """A child forked from a rank has its queue but not its thread, and must stay silent."""
        if self.exporter is not None:
            self.is_open = False

    def close(self) -> None:
        self._end(lambda: RankExit(time_ns=time.time_ns(), steps=self.steps_done))

    def withdraw(self) -> None:
        """Stop recording, while the process goes on."""
        self._end(RankResumed)

    def _end(self, last_record: Callable[[], Record]) -> None:
        if self.exporter is not None and self.is_open:
            self._probes.call_untimed("close")
            self.emit(last_record())
            self.is_open = False
            guard.guarded("the export at exit")(self.exporter.close)()
        self.is_open = False

    def want_batches(self, wanted: bool) -> None:
        """Whether probes hear of this step's batches."""
        self.wants_batches = wanted

    def use_progress_page(self, words: memoryview) -> None:
        self.progress = words

    def spend(self, work: str, seconds: float) -> None:
        """Bill time that a probe's own hook took on the training thread, if the plan asked for that work."""
        if getattr(self.step.plan, work) and not self._probes.device_was_busy:
            self.schedule.spent_s[work] += seconds

    def overlap_with(self, is_device_busy: Callable[[], bool]) -> None:
        """From here on, the schedule goes by the times that a device reports."""
        self._probes.is_device_busy = is_device_busy
        self.schedule.await_device_times()

    def _backlog_bytes(self) -> int:
        return self.queue.held_bytes + (self.exporter.undelivered_bytes if self.exporter else 0)

    # Recording. These may be called from any thread, also before the process is a rank.

    def emit(self, record: Record, sticky_key: Hashable | None = None) -> None:
        """With a key, the latest record under it is sent again to an agent that replaces a dead one."""
        if self.is_open:
            self.queue.put(record, sticky_key)

    def record_span(
        self,
        name: str,
        start_ns: int,
        step: int | None,
        attributes: Mapping[str, Any] | None = None,
        error: str | None = None,
    ) -> None:
        """A span that ends now."""
        self.emit(
            Span(
                name=plain_name(name),
                start_ns=start_ns,
                end_ns=time.time_ns(),
                step=step,
                attributes=attributes_from(attributes or {}),
                error=error and scrub_text(error),
            )
        )

    def record_event(self, name: str, attributes: Mapping[str, Any]) -> None:
        now_ns, step = time.time_ns(), self.step.number
        self.emit(
            Event(name=plain_name(name), time_ns=now_ns, step=step, attributes=attributes_from(attributes))
        )

    def record_framework(self, name: str, version: str, config: Mapping[str, Any]) -> None:
        self.emit(
            FrameworkInfo(name=name, version=str(version), config=scrub(dict(config))), ("framework", name)
        )

    def flush_soon(self) -> None:
        if self.exporter is not None:
            self.exporter.flush_soon()

    def await_findings(self, settle_step: int | None = None, timeout_s: float = 2.0) -> list[Finding]:
        """Deliver what is queued and wait for the verdict on a step: by default the last one finished."""
        if self.exporter is None or not self.is_open:
            return []
        return self.exporter.await_findings(
            self.step.number - 1 if settle_step is None else settle_step, timeout_s
        )

    # What the export thread calls.

    def background(self) -> None:
        self._probes.call_untimed("background")

    def hear_findings(self, findings: list[Finding]) -> None:
        if any(
            found.severity != "info" or found.kind in _SUSPICIOUS_KINDS
            for found in findings
            if self._is_ours(found)
        ):
            self.schedule.suspect()
        self._probes.call_untimed("new_findings", findings)

    def _is_ours(self, finding: Finding) -> bool:
        return self.identity is not None and finding.attempt == self.identity.attempt

    def hear_job_interval(self, interval: int) -> None:
        self.schedule.follow_job(interval)

    def coverage_record(self, dropped_records: int) -> Coverage:
        return self.coverage.to_record(self.steps_done, dropped_records)
