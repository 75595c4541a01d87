"""The part of a session that adapters drive: where phases, updates and steps begin and end."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankwatch.export.queue import Deferred
from rankwatch.liveness.page import PHASE, PHASE_CODES, PROGRESS_NS
from rankwatch.liveness.runtime import Runtime
from rankwatch.safety import guard
from rankwatch.safety.user_text import plain_name
from rankwatch.schema.records import STEPS_SEEN
from rankwatch.schema.steps import BACKWARD, FORWARD, MAX_RANKS_PER_TRACE, OPTIMIZER
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.load import Settings
from rankwatch.tensors import read_later
from rankwatch.tensors.watched import TensorSource


class Session(Recorder):
    """Probes see only the `Recorder` in it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Until the user calls `rankwatch.step`.
        self.updates_end_steps = True
        self._watch_handlers: list[Callable[[Any, Any], bool]] = []
        self._spent_before_step_s = 0.0
        self._unchecked_step_cost_s = 0.0
        self._check_cost_s = 0.0

    def use_source(self, source: TensorSource) -> None:
        self.source = source

    def use_runtime(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def on_watch(self, handler: Callable[[Any, Any], bool]) -> None:
        """`rankwatch.watch` calls it with the model and the optimizer. It returns whether it took them."""
        self._watch_handlers.append(handler)

    def watch(self, model_or_chunks: Any, optimizer: Any) -> None:
        if not any(handler(model_or_chunks, optimizer) for handler in self._watch_handlers):
            guard.warn_once(f"watch() does not know a {type(model_or_chunks).__name__}, and leaves it out")

    def log(self, numbers: Mapping[str, Any]) -> Sequence[str]:
        """Returns the names whose value is not one number."""
        refused = []
        for name, value in numbers.items():
            try:
                self.step.log(plain_name(name), read_later(value))
            except (TypeError, ValueError):
                refused.append(name)
        return refused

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
