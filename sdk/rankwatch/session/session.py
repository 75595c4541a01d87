"""The part of a session that adapters drive: where phases, updates and steps begin and end."""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankwatch.liveness.page import PHASE, PHASE_CODES, PROGRESS_NS
from rankwatch.liveness.runtime import Runtime
from rankwatch.safety import guard
from rankwatch.safety.user_text import plain_name
from rankwatch.schema.steps import BACKWARD, FORWARD, MAX_RANKS_PER_TRACE, OPTIMIZER, TrainingSwitch
from rankwatch.session.plan import EVERYTHING, NOTHING, Plan
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import MAX_PHASE_SPANS, Step
from rankwatch.settings.load import Settings
from rankwatch.tensors import read_later
from rankwatch.tensors.watched import TensorSource

_READINGS = NOTHING._replace(weights=True, state=True, gradients=True, traced=True)
# Inner loops make a model and an optimizer for a few steps each, and must not each open at full cost.
_BRIEF_TRAINING_STEPS = 16


class Session(Recorder):
    """Probes see only the `Recorder` in it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # Until the user calls `rankwatch.step`.
        self.updates_end_steps = True
        self._watch_handlers: list[Callable[[Any, Any], bool]] = []
        # Training -> its next step and how many it has done, while another is under way.
        self._paused: dict[int, tuple[int, int]] = {}
        # Where a framework or a load says that a training stands: the step, and `steps_done` at the time.
        self._counted = self._loaded = (0, -1)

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

    def end_phase(self, name: str, _outcome: Any = None) -> None:
        start_ns = self._open_phases.pop(name, None)
        if start_ns is not None and self.is_open:
            self.progress[PROGRESS_NS] = end_ns = time.time_ns()
            self.progress[PHASE] = 0
            if len(phases := self.step.phases) < MAX_PHASE_SPANS:
                phases.append((name, start_ns, end_ns))
            else:
                self.step.add_seconds(name, (end_ns - start_ns) / 1e9)
            if "phase_end" in self._probes.due:
                self._probes.call("phase_end", name)

    def before_update(self, optimizer: Any, learning_rate: Any = None, phase: str | None = OPTIMIZER) -> None:
        """Gradients are complete and `optimizer` is about to apply them. Opens `phase`; a step that
        is compiled whole has none."""
        if not ((self.is_open and self.exporter) or self.start()):
            return
        step, probes = self.step, self._probes
        if not step.updated:
            step.updated = True
            if "before_first_update" in probes.due:
                probes.call("before_first_update", step)
        if step.learning_rate is None and learning_rate is not None:
            step.learning_rate = read_later(learning_rate)
        if "before_update" in probes.due:
            probes.call("before_update", step, optimizer)
        if phase:
            self.begin_phase(phase)

    def end_step(self, marked: tuple[Step, int] | None = None) -> None:
        """`marked`: the step really ended earlier, at this `Step.mark()` and time."""
        if not ((self.is_open and self.exporter) or self.start()):
            return
        step, probes, schedule = self.step, self._probes, self.schedule
        step_ns = (marked[1] if marked else time.time_ns()) - step.start_ns
        plan = schedule.begin_next(step_ns / 1e9, step.number + 1)
        if plan.weights and step.updated:
            probes.call("after_last_update", step, due=probes.calls_for(plan))
        probes.call("step_end", step)
        if step.plan.weights or step.plan.replay:
            schedule.note_costs(step.plan)
        end_ns = marked[1] if marked else time.time_ns()
        self.step = Step(step.number + 1, plan, end_ns)
        if marked:
            step.hand_over(marked[0], self.step)
        self.steps_done += 1
        self.steps_in_training += 1
        traced = step.plan.traced and (self.rank.placement.rank or 0) < MAX_RANKS_PER_TRACE
        step.ending = end_ns, traced, schedule.wanted, schedule.automatic
        self.queue.put_small(step)
        if plan is not step.plan:
            probes.follow(plan)
        probes.call("step_begin", self.step)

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
        """Renumber the step under way. Its plan only grows: a probe must hear when to unset its hooks."""
        if number != self.step.number:
            self.step.number = number
            self._add_to_plan(self.schedule.plan(number))

    def follow_count(self, updates_done: int) -> None:
        """The framework's own count wins, unless it would use a step's number twice, as a second fit does."""
        self._counted = (updates_done, self.steps_done)
        if updates_done > self.step.number and not self.step.updated:
            self.set_step(updates_done)

    def resume_at(self, step: int) -> None:
        """What has just been loaded was saved at this step. It counts if a training begins with it."""
        self._loaded = (step, self.steps_done)

    def number_first_step(self, count_in_state: Callable[[], int]) -> None:
        """At a training's first update, by the framework's count, a load's step, or the optimizer's own."""
        told = [step for step, when in (self._counted, self._loaded) if step and when == self.steps_done]
        self.set_step(self.step.number or next(iter(told), 0) or count_in_state())

    def switch_training(self, training: int) -> None:
        """The step under way turns out to belong to a new training, or to one that had paused."""
        was_brief = self.steps_in_training < _BRIEF_TRAINING_STEPS
        self._paused[self.training] = (self.step.number, self.steps_in_training)
        self.training = training
        self.step.number, self.steps_in_training = self._paused.pop(training, (0, 0))
        self.emit(
            TrainingSwitch(training=training, step=self.step.number, time_ns=time.time_ns()), "training"
        )
        if not self.steps_in_training:
            self._add_to_plan(EVERYTHING)
            if not was_brief:
                self.schedule.open_training()

    def _add_to_plan(self, plan: Plan) -> None:
        self.step.plan = Plan(*map(operator.or_, self.step.plan, plan))
        self._probes.follow(self.step.plan)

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
        has_passes = any(name in (FORWARD, BACKWARD) for name, _, _ in self.step.phases)
        if not (self._open_phases or self.step.updated or has_passes):
            self._add_to_plan(_READINGS if self.schedule.automatic else EVERYTHING)
