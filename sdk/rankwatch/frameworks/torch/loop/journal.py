"""Writes down the loop's events while the window is open. Hooks ask `window.is_open` before they call."""

import functools
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.discovery import ORDINARY, innermost
from rankwatch.frameworks.torch.loop import models
from rankwatch.frameworks.torch.loop.averages import Averages
from rankwatch.frameworks.torch.loop.evaluations import Evaluations
from rankwatch.frameworks.torch.loop.lines import users_line
from rankwatch.frameworks.torch.loop.loaders import Passes
from rankwatch.frameworks.torch.loop.reach import Reach
from rankwatch.frameworks.torch.loop.samples import (
    NOTHING,
    Mark,
    Reading,
    Sampler,
    are_outdated,
    digest,
    digests_of,
    start_of,
)
from rankwatch.frameworks.torch.loop.window import LONG_STEPS, SHORT_STEPS, Window
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.inputs import arrays_in, random_states, torch_random_states
from rankwatch.safety.guard import guarded
from rankwatch.schema.loop import (
    Backward,
    Called,
    Clipped,
    Fetched,
    LoopEvent,
    LoopEvents,
    StepDigests,
    Updated,
)
from rankwatch.schema.records import Record
from rankwatch.schema.tensors import Replicas
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Pending, Step
from rankwatch.tensors import Measurement, capturing, measure
from rankwatch.tensors.torch_tensors import unobserved

_PART = "the loop probe"
_PARTS_OF_A_BATCH, _TENSORS_OF_A_BATCH, _ELEMENTS_OF_DATA = 16, 4, 65_536
_NUMBERS = (int, float)
# Python's and numpy's generators are slow to read. A stretch drops them if they stand still for so long.
_STEPS_AT_REST = 4
# A plain step has one backward pass, from no gradients, and each optimizer then applies some. After so many
# in a row, the reading at the update tells enough.
_PLAIN_STEPS = 16
_STEPS_BETWEEN_LINES = 4
# A step that has more, or that never ends, is sent in parts, and only so many of them.
_EVENTS_IN_A_RECORD, _RECORDS_OF_A_STEP = 96, 40


class Journal(Probe):
    name = "loop"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.window = Window()
        self._source = torch_source(recorder)
        self.sampler = Sampler(self._source)
        self.evaluations = Evaluations(recorder, self.window)
        # Of the latest forward pass and update. Another value opens the window.
        self.in_train_mode, self.has_rate = True, True
        self.passes, self._reach, self._averages = Passes(recorder), Reach(recorder), Averages(recorder)
        # Each builds its event on the export thread, once all of `_pending` is ready.
        self._events: list[Callable[[], LoopEvent]] = []
        self._pending: list[Pending] = []
        self._lines: dict[str, str] = {}
        self._follows, self._records_of_step = False, 0
        self._data: list[Measurement] = []
        self._has_loader = self._is_scaled = False
        self._backward_passes = self._updates = self._plain_steps = 0
        self._clipped_iterators: deque[Iterator[Any]] = deque(maxlen=4)
        self._random_before: dict[str, int] = {}
        self._random_after: dict[str, int] = {}
        # The model draws, and yet the last two steps ended in one state.
        self._model_draws = self._stream_may_be_reset = False
        # Of those two generators, at the end of this stretch's first steps.
        self._slow_states: list[tuple[int | None, int | None]] = []
        self._in_eval: dict[int, tuple[bool, list[int], str]] = {}
        self._buffers: tuple[Replicas | None, list[models.Buffer]] | None = None
        self._source.on_refresh.append(self._forget_models)

    def _forget_models(self) -> None:
        self._in_eval, self._buffers = {}, None

    def note_optimizer(self) -> None:
        self.window.open_anew(self.recorder.steps_done)
        self._reach.start_again()
        self._slow_states, self._plain_steps, self._lines = [], 0, {}

    def note_change(self) -> None:
        self.window.ask(self.recorder.steps_done, LONG_STEPS)

    def note_pass(self) -> None:
        self.window.ask(self.recorder.steps_done, SHORT_STEPS)

    @guarded(_PART)
    def note_batch(self, iterator: Any, batch: Any) -> None:
        shapes, measurement = self._read_data(batch)
        of, position = self.passes.of(iterator), iterator._num_yielded
        self._has_loader = True
        is_packed = type(batch) is not list and isinstance(batch, Mapping) and "position_ids" in batch
        self._add(
            Fetched,
            lambda: Fetched(of.number, position, digests_of(measurement, shapes), *of[1:], is_packed),
        )

    @guarded(_PART)
    def note_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        is_training = innermost(model).training
        if is_training != self.in_train_mode:
            self.in_train_mode = is_training
            self.note_change()
        if not self.window.is_open:
            return
        if not self._random_before and (self._plain_steps < _PLAIN_STEPS or self._stream_may_be_reset):
            self._random_before = torch_random_states()
        shapes, measurement = self._read_data(inputs)
        needs_gradient = any(isinstance(each, torch.Tensor) and each.requires_grad for each in inputs)
        event = Called(models.name_of(model), "train", None, needs_gradient)
        event.rows = shapes[0][0] if shapes and shapes[0] else None
        if not is_training:
            is_whole, event.optimizers, event.modal_layer = self._describe_eval(model)
            event.mode = "eval" if is_whole else "mixed"

        def build() -> Called:
            if shapes and not measurement.skipped:
                event.inputs = digest(measurement.stats()["fingerprint"])
            return event

        self._add(Called, build)
        self._reach.before_forward()

    def _describe_eval(self, model: nn.Module) -> tuple[bool, list[int], str]:
        if id(model) not in self._in_eval:
            trainable = {id(each) for each in model.parameters() if each.requires_grad}
            holders = [
                self.sampler.number(optimizer)
                for optimizer in list(self._source.optimizers.values())
                if any(id(each) in trainable for group in optimizer.param_groups for each in group["params"])
            ]
            self._in_eval[id(model)] = models.is_wholly_in_eval(model), holders, models.modal_layer(model)
        return self._in_eval[id(model)]

    @guarded(_PART)
    def before_backward(self) -> Callable[[Any], None]:
        self._backward_passes += 1
        before = self.sampler.read(with_weights=False)
        if before.has_gradients or self._backward_passes > 1:
            self._plain_steps = -1
        return functools.partial(self._after_backward, before)

    @guarded(_PART)
    def _after_backward(self, before: Reading, outcome: Any) -> None:
        if not (has_failed := isinstance(outcome, BaseException)):
            if self._plain_steps >= _PLAIN_STEPS:
                self._add(Backward, lambda: Backward({}, {}))
            else:
                after = self.sampler.read()
                self._add(Backward, lambda: Backward(before.samples(), after.samples()), before, after)
        self._reach.after_backward(has_failed)

    @guarded(_PART)
    def note_clipping(self, parameters: Any, limit: Any) -> None:
        if self.recorder.exporter is None or not self.recorder.is_open or capturing():
            return
        known, is_spent = float(limit) if isinstance(limit, _NUMBERS) else None, self._is_spent(parameters)
        if self._is_scaled or self._backward_passes > 1:
            before = self.sampler.read(with_weights=False)
            self._add(Clipped, lambda: Clipped(known, before.samples(), is_spent), before)
        else:
            self._add(Clipped, lambda: Clipped(known, {}, is_spent))

    def _is_spent(self, parameters: Any) -> bool:
        if inspect.isgenerator(parameters):
            return parameters.gi_frame is None
        if type(parameters) not in (filter, map, itertools.chain):
            return False
        # Clipping uses it up, so keeping it keeps no parameter.
        if not (is_known := parameters in self._clipped_iterators):
            self._clipped_iterators.append(parameters)
        return is_known

    @guarded(_PART)
    def before_optimizer(self, optimizer: Any) -> Callable[[], None]:
        number, groups = self.sampler.number(optimizer), optimizer.param_groups
        rates = [rate for group in groups if isinstance(rate := group.get("lr"), _NUMBERS)]
        extremes = (float(min(rates)), float(max(rates))) if rates and len(rates) == len(groups) else None
        marks: list[Mark] = []
        before, event = self.sampler.read(number, marks=marks), Updated(number, extremes, None, None)
        if before.counts and not before.has_gradients:
            with unobserved():
                held = (each for group in groups for each in group["params"])
                event.is_empty = all(each.is_leaf and each.grad is None for each in held)
        return functools.partial(self._after_optimizer, event, before, marks, self.recorder.step.loss_scale)

    @guarded(_PART)
    def _after_optimizer(self, event: Updated, before: Reading, marks: list[Mark], scale: Any) -> None:
        number, after, self._is_scaled = event.optimizer, before, scale is not None
        # A fused optimizer unscales the gradients inside its kernel.
        if self._is_scaled or are_outdated(marks):
            after = self.sampler.read(number, with_weights=False)
        self._pending += [scale] if scale else []
        self._updates += before.has_gradients

        def build() -> Updated:
            event.before, event.after = before.samples().get(number), after.samples().get(number)
            event.loss_scale = scale.value() if scale else None
            return event

        self._add(Updated, build, before, after)

    def _read_data(self, value: Any) -> tuple[list[tuple[int, ...]], Measurement]:
        found: list[Any] = []
        for each in itertools.islice(value, _PARTS_OF_A_BATCH) if type(value) in (list, tuple) else (value,):
            # The usual case, without the calls that `arrays_in` makes.
            if type(each) is torch.Tensor:
                found += [each] if each.grad_fn is None and not each.is_nested else []
            elif each is not None:
                found += [array for _, array in itertools.islice(arrays_in(each, "", 0), _TENSORS_OF_A_BATCH)]
        del found[_TENSORS_OF_A_BATCH:]
        shapes = []
        for at, array in enumerate(found):
            shapes.append(shape := tuple(map(int, array.shape)))
            if math.prod(shape) > _ELEMENTS_OF_DATA:
                with unobserved():
                    found[at] = start_of(array, _ELEMENTS_OF_DATA)
        measurement = measure(found)
        self._pending.append(measurement)
        if found:
            self._data.append(measurement)
        return shapes, measurement

    def _add(self, kind: type, build: Callable[[], LoopEvent], *readings: Reading) -> None:
        if kind.__name__ not in self._lines:
            self._lines[kind.__name__] = users_line()
        self._events.append(build)
        for reading in readings:
            self._pending.append(reading.measurement)
        if len(self._events) >= _EVENTS_IN_A_RECORD:
            self._send()
            del self._data[_EVENTS_IN_A_RECORD:]
            self._records_of_step += 1
            if self._records_of_step >= _RECORDS_OF_A_STEP:
                self.window.is_open = self._follows = False

    def _send(self) -> None:
        events, pending, self._events, self._pending = self._events, self._pending, [], []
        if events and self.recorder.is_open:
            record = LoopEvents(
                step=self.recorder.step.number,
                events=[],
                follows=self._follows,
                optimizers=self.sampler.labels,
                lines=dict(self._lines),
            )
            self._follows = True

            def build() -> list[Record]:
                record.events = [event() for event in events]
                return [record]

            self.recorder.queue.put(Deferred(lambda: all(each.ready() for each in pending), build))

    def step_end(self, step: Step) -> None:
        window, done = self.window, self.recorder.steps_done + 1
        if done < window.next_step:
            return
        if window.is_open:
            self._send_digests(step.number)
            self._send()
            self._averages.after_step(step.number)
            self.recorder.coverage.count("loop rules")
        is_plain = window.is_open and self._updates == len(self.sampler.labels) and not self._is_scaled
        self._plain_steps = self._plain_steps + 1 if is_plain else 0
        self._records_of_step = self._backward_passes = self._updates = 0
        if not done % _STEPS_BETWEEN_LINES:
            self._lines = {}
        window.advance(done)
        if not window.is_open:
            self._follows, self._in_eval, self._slow_states, self._lines = False, {}, [], {}
            self.sampler.choose_again()
        self._reach.leave()

    def _send_digests(self, step: int) -> None:
        if self._buffers is None:
            self._buffers = models.unshared_buffers(self._source)
        replicas, buffers = self._buffers
        names, measured = [], NOTHING
        if buffers:
            live = {name: getattr(owner(), attribute, None) for name, owner, attribute in buffers}
            names = [name for name, buffer in live.items() if buffer is not None]
            with unobserved():
                measured = measure([start_of(live[name], _ELEMENTS_OF_DATA) for name in names])
        record = StepDigests(
            step=step,
            random_before=self._random_before,
            random_after=self._random_states(),
            seed=torch.default_generator.initial_seed(),
            has_loader=self._has_loader,
            has_inference=self.evaluations.has_run(),
            is_alone=self._source.layouts == [ORDINARY] and not self._source.meshes,
            replicas=replicas,
        )
        if self._random_before:
            self._model_draws = not self._random_before.items() <= record.random_after.items()
        self._stream_may_be_reset = self._model_draws and record.random_after == self._random_after
        self._random_after = record.random_after
        data, self._data, self._random_before, self._has_loader = self._data, [], {}, False

        def build() -> list[Record]:
            record.buffers = {name: value for value, name in digests_of(measured, names)}
            if data and not any(each.skipped for each in data):
                record.data = hash(tuple(digest(each.stats()["fingerprint"]) for each in data))
            return [record]

        self.recorder.queue.put(Deferred(lambda: all(each.ready() for each in (*data, measured)), build))

    def _random_states(self) -> dict[str, int]:
        seen = self._slow_states
        if len(seen) == _STEPS_AT_REST and seen[1] == seen[-1]:
            return torch_random_states()
        states = random_states()
        if len(seen) < _STEPS_AT_REST:
            seen.append((states.get("python"), states.get("numpy")))
        return states

    def close(self) -> None:
        self._send()


@functools.cache
def journal(recorder: Recorder) -> Journal:
    return Journal(recorder)
