"""The state of one watched process: what adapters drive and probes record into."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rankwatch.export.queue import Deferred, RecordQueue
from rankwatch.identity.placement import Identity
from rankwatch.liveness.page import PHASE, PHASE_CODES, PROGRESS_NS, WORDS
from rankwatch.safety import guard
from rankwatch.safety.scrub import scrub, scrub_text
from rankwatch.safety.user_text import attributes_from, plain_name
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import STEPS_SEEN, Event, FrameworkInfo, RankExit, Record, Span
from rankwatch.schema.steps import BACKWARD, FORWARD, MAX_RANKS_PER_TRACE, OPTIMIZER
from rankwatch.session.coverage import CoverageLog
from rankwatch.session.probe import Group, Probe, Probes
from rankwatch.session.rank import Rank
from rankwatch.session.schedule import Schedule
from rankwatch.session.step import Step, first_step
from rankwatch.session.tables import TableRecorder
from rankwatch.settings.core import BUDGET, INTERVAL, STRICT
from rankwatch.settings.load import Settings
from rankwatch.tensors import read_later
from rankwatch.tensors.watched import TensorSource

if TYPE_CHECKING:
    from rankwatch.export.exporter import Exporter


class Session:
    """Made in every process that imports a framework. It starts, with a thread and an agent, only when
    training does, so launchers and data workers never become ranks."""

    def __init__(self, settings: Settings) -> None:
        guard.strict = settings[STRICT]
        self.settings = settings
        self.schedule = Schedule(settings[INTERVAL], settings[BUDGET])
        self.coverage = CoverageLog()
        self.queue = RecordQueue()
        self.tables = TableRecorder(self.queue, self.coverage, self.schedule)
        self.rank = Rank()
        self.source = TensorSource()
        self.step = first_step()
        self.steps_done = 0
        # An adapter that knows where its framework's steps end clears this and calls `end_step` itself.
        self.updates_end_steps = True
        # What `rankwatch.watch` calls. Each returns whether it took the model.
        self.watch_handlers: list[Callable[[Any, Any], bool]] = []
        self.is_open = True
        # Set by the probe that wants to hear of this step's batches.
        self.wants_batches = True
        # The words of the progress page. A list stands in until there is one.
        self.progress: memoryview | list[int] = [0] * WORDS
        self.exporter: Exporter | None = None
        self._probes = Probes()
        self._open_phases: dict[str, int] = {}
        # Asked several times in each step, so it runs no Python code.
        self.in_phase: Callable[[str], bool] = self._open_phases.__contains__
        self._spent_before_step_s = 0.0
        self._unchecked_step_cost_s = 0.0
        self._check_cost_s = 0.0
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
        self.exporter = Exporter(self, self._probes)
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
        if self.exporter is not None and self.is_open:
            self._probes.call_untimed("close")
            self.emit(RankExit(time_ns=time.time_ns(), steps=self.steps_done))
            self.is_open = False
            guard.guarded("the export at exit")(self.exporter.close)()
        self.is_open = False

    # The life of a step, as adapters report it.

    def begin_phase(self, name: str) -> None:
        if (self.is_open and self.exporter) or self.start():
            if "phase_begin" in self._probes.due:
                self._probes.call("phase_begin", name)
            self._open_phases[name] = self.progress[PROGRESS_NS] = time.time_ns()
            self.progress[PHASE] = PHASE_CODES.get(name, 0)

    def end_phase(self, name: str) -> None:
        start_ns = self._open_phases.pop(name, None)
        if start_ns is not None and self.is_open:
            self.progress[PROGRESS_NS] = end_ns = time.time_ns()
            self.progress[PHASE] = 0
            self.step.add_phase(name, start_ns, end_ns)
            if "phase_end" in self._probes.due:
                self._probes.call("phase_end", name)

    def before_update(self, optimizer: Any, learning_rate: Any = None, phase: str | None = OPTIMIZER) -> None:
        """Gradients are complete and `optimizer` is about to apply them. Opens `phase`; a step that
        is compiled whole has none."""
        if not ((self.is_open and self.exporter) or self.start()):
            return
        if self.step.checked:
            with self.source.unchanging():
                self._announce_update(optimizer, learning_rate)
        else:
            self._announce_update(optimizer, learning_rate)
        if phase:
            self.begin_phase(phase)

    def _announce_update(self, optimizer: Any, learning_rate: Any) -> None:
        step = self.step
        if not step.updated:
            step.updated = True
            self._probes.call("before_first_update", step)
        if step.learning_rate is None and learning_rate is not None:
            step.learning_rate = read_later(learning_rate)
        self._probes.call("before_update", step, optimizer)

    def after_update(self) -> None:
        self.end_phase(OPTIMIZER)

    def end_step(self, marked: tuple[Step, int] | None = None) -> None:
        """`marked`: the step really ended earlier, at this `Step.mark()` and time."""
        if not self.start():
            return
        step = self.step
        step.precedes_check = self.schedule.is_checked(step.number + 1)
        if step.precedes_check:
            with self.source.unchanging():
                self._probes.call("step_end", step)
        else:
            self._probes.call("step_end", step)
        end_ns = marked[1] if marked else time.time_ns()
        self.step = Step(step.number + 1, step.precedes_check, end_ns)
        if marked:
            step.hand_over(marked[0], self.step)
        self.steps_done += 1
        self.coverage.count(STEPS_SEEN)
        self._account(step, end_ns)
        traced = step.checked and (self.rank.placement.rank or 0) < MAX_RANKS_PER_TRACE
        interval = self.schedule.wanted
        self.queue.put(Deferred(step.ready, lambda: [step.to_record(end_ns, traced, interval)]))
        self._probes.note_step(self.step.checked)
        self._probes.call("step_begin", self.step)

    def end_step_by_hand(self) -> None:
        step = self.step
        # The first call can come right after an update that has just ended the step.
        already_ended = self.updates_end_steps and self.steps_done and not step.phases and not step.updated
        self.updates_end_steps = False
        if already_ended or not self.start():
            return
        if not step.updated:
            self._probes.call("before_first_update", step)
            self._probes.call("before_update", step, None)
        self.end_step()

    def set_step(self, number: int) -> None:
        """The framework's own count for the step under way."""
        if number != self.step.number:
            self.step.number = number
            self.step.checked = self.steps_done == 0 or self.schedule.is_checked(number)
            # Never off within a step: a probe that has set hooks must hear when to take them off.
            if self.step.checked:
                self._probes.note_step(True)

    def note_batch(self, origin: str, value: Any) -> None:
        if self.wants_batches and self.start():
            self._probes.call("batch", origin, value)

    def note_evaluation(self) -> None:
        if self.exporter is not None and self.is_open:
            self._probes.call_untimed("evaluation")

    def before_save(self) -> None:
        if self.exporter is not None and self.is_open:
            self._probes.call_untimed("before_save")

    def check_this_step(self) -> None:
        """Whatever the interval, unless the step's work has begun."""
        if not (self._open_phases or self.step.updated or {FORWARD, BACKWARD} & self.step.seconds.keys()):
            self.step.checked = True
            self._probes.note_step(True)

    def spend(self, seconds: float) -> None:
        """Bill time that a probe's own hook took on the training thread."""
        self._probes.spent_s += seconds

    def _account(self, step: Step, end_ns: int) -> None:
        spent_s = self._probes.spent_s - self._spent_before_step_s
        self._spent_before_step_s = self._probes.spent_s
        self.schedule.note_step(max((end_ns - step.start_ns) / 1e9 - spent_s, 1e-6))
        if not step.checked and not step.precedes_check:
            self._unchecked_step_cost_s = spent_s
            return
        self._check_cost_s += max(spent_s - self._unchecked_step_cost_s, 0)
        if step.checked:
            self.schedule.note_check(self._check_cost_s)
            self._check_cost_s = 0.0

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

    def log(self, numbers: Mapping[str, Any]) -> Sequence[str]:
        """Returns the names whose value is not one number."""
        refused = []
        for name, value in numbers.items():
            try:
                self.step.log(plain_name(name), read_later(value))
            except (TypeError, ValueError):
                refused.append(name)
        return refused

    def watch(self, model_or_chunks: Any, optimizer: Any) -> None:
        if not any(handler(model_or_chunks, optimizer) for handler in self.watch_handlers):
            guard.warn_once(f"watch() does not know a {type(model_or_chunks).__name__}, and leaves it out")

    def await_findings(self, settle_step: int | None = None, timeout_s: float = 2.0) -> list[Finding]:
        """Deliver what is queued and wait for the verdict on a step: by default the last one finished."""
        if self.exporter is None or not self.is_open:
            return []
        return self.exporter.await_findings(
            self.step.number - 1 if settle_step is None else settle_step, timeout_s
        )
