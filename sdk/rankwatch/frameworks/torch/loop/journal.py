"""Writes down the loop's events while the window is open. Hooks ask `window.is_open` before they call."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.loop import models
from rankwatch.frameworks.torch.loop.averages import Averages
from rankwatch.frameworks.torch.loop.evaluations import Evaluations
from rankwatch.frameworks.torch.loop.lines import users_line
from rankwatch.frameworks.torch.loop.loaders import Passes
from rankwatch.frameworks.torch.loop.reach import Reach
from rankwatch.frameworks.torch.loop.samples import Reading, Sampler, digest, digests_of, start_of
from rankwatch.frameworks.torch.loop.window import LONG_STEPS, SHORT_STEPS, Window
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.inputs import arrays_in, random_states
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
_TENSORS_OF_A_BATCH = 4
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
        self._passes, self._reach, self._averages = Passes(), Reach(recorder), Averages(recorder)
        # Each builds its event on the export thread, once all of `_pending` is ready.
        self._events: list[Callable[[], LoopEvent]] = []
        self._pending: list[Pending] = []
        self._lines: dict[str, str] = {}
        self._follows, self._records_of_step = False, 0
        self._data: list[Measurement] = []
        self._random_before: dict[str, int] = {}
        self._in_eval: dict[int, tuple[bool, list[int], str]] = {}
        self._buffers: tuple[Replicas | None, list[models.Buffer]] | None = None
        self._source.on_refresh.append(self._forget_models)

    def _forget_models(self) -> None:
        self._in_eval, self._buffers = {}, None

    def note_optimizer(self) -> None:
        self.window.open_anew(self.recorder.steps_done)
        self._reach.start_again()

    def note_change(self) -> None:
        self.window.ask(self.recorder.steps_done, LONG_STEPS)

    def note_pass(self) -> None:
        self.window.ask(self.recorder.steps_done, SHORT_STEPS)

    @guarded(_PART)
    def note_batch(self, iterator: Any, batch: Any) -> None:
        shapes, measurement = self._read_data(batch)
        of, position = self._passes.of(iterator), iterator._num_yielded
        is_packed = isinstance(batch, Mapping) and "position_ids" in batch
        self._add(
            Fetched,
            lambda: Fetched(of.number, position, digests_of(measurement, shapes), *of[1:], is_packed),
        )

    @guarded(_PART)
    def note_forward(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        if model.training != self.in_train_mode:
            self.in_train_mode = model.training
            self.note_change()
        if not self.window.is_open:
            return
        self._random_before = self._random_before or random_states()
        shapes, measurement = self._read_data(inputs)
        needs_gradient = any(isinstance(each, torch.Tensor) and each.requires_grad for each in inputs)
        event = Called(models.name_of(model), "train", None, needs_gradient)
        if not innermost(model).training:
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
        before = self.sampler.read()

        @guarded(_PART)
        def end(outcome: Any) -> None:
            if not isinstance(outcome, BaseException):
                after = self.sampler.read()
                self._add(Backward, lambda: Backward(before.samples(), after.samples()), before, after)
            self._reach.after_backward(isinstance(outcome, BaseException))

        return end

    @guarded(_PART)
    def note_clipping(self, limit: Any) -> None:
        if self.recorder.exporter is not None and self.recorder.is_open and not capturing():
            before, known = self.sampler.read(), float(limit) if isinstance(limit, int | float) else None
            self._add(Clipped, lambda: Clipped(known, before.samples()), before)

    @guarded(_PART)
    def before_optimizer(self, optimizer: Any) -> Callable[[], None]:
        number, scale = self.sampler.number(optimizer), self.recorder.step.loss_scale
        rates = [group.get("lr") for group in optimizer.param_groups]
        are_plain = rates and all(isinstance(each, int | float) for each in rates)
        extremes = (float(min(rates)), float(max(rates))) if are_plain else None
        before = self.sampler.read(number)

        @guarded(_PART)
        def end() -> None:
            after = self.sampler.read(number)
            self._pending += [scale] if scale else []
            self._add(
                Updated,
                lambda: Updated(
                    number,
                    extremes,
                    before.samples().get(number),
                    after.samples().get(number),
                    scale.value() if scale else None,
                ),
                before,
                after,
            )

        return end

    def _read_data(self, value: Any) -> tuple[list[tuple[int, ...]], Measurement]:
        found = [array for _, array in itertools.islice(arrays_in(value, "", 0), _TENSORS_OF_A_BATCH)]
        measurement = measure(found)
        self._pending.append(measurement)
        if found:
            self._data.append(measurement)
        return [tuple(map(int, array.shape)) for array in found], measurement

    def _add(self, kind: type, build: Callable[[], LoopEvent], *readings: Reading) -> None:
        if kind.__name__ not in self._lines:
            self._lines[kind.__name__] = users_line()
        self._events.append(build)
        self._pending += [reading.measurement for reading in readings]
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
                lines=self._lines,
            )
            self._follows, self._lines = True, {}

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
        self._records_of_step = 0
        window.advance(done)
        if not window.is_open:
            self._follows, self._in_eval = False, {}
            self.sampler.choose_again()
        self._reach.leave()

    def _send_digests(self, step: int) -> None:
        if self._buffers is None:
            self._buffers = models.unshared_buffers(self._source)
        replicas, buffers = self._buffers
        live = {name: getattr(owner(), attribute, None) for name, owner, attribute in buffers}
        names = [name for name, buffer in live.items() if buffer is not None]
        with unobserved():
            measured = measure([start_of(buffer) for buffer in live.values() if buffer is not None])
        record = StepDigests(
            step=step, random_before=self._random_before, random_after=random_states(), replicas=replicas
        )
        data, self._data, self._random_before = self._data, [], {}

        def build() -> list[Record]:
            record.buffers = {name: value for value, name in digests_of(measured, names)}
            if data and not any(each.skipped for each in data):
                record.data = hash(tuple(digest(each.stats()["fingerprint"]) for each in data))
            return [record]

        self.recorder.queue.put(Deferred(lambda: all(each.ready() for each in (*data, measured)), build))

    def close(self) -> None:
        self._send()


@functools.cache
def journal(recorder: Recorder) -> Journal:
    return Journal(recorder)
