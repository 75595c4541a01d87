"""Reads a few small gradients on every step, before any reduction spreads a NaN to the other ranks.

They are the ones nearest the input, which backward reaches last and so carries every fault to.
"""

import functools
import math
import time
from collections import deque
from typing import Any

import torch

from rankwatch.frameworks.torch.device_clock import device_clock
from rankwatch.frameworks.torch.gradient_hooks import register_first
from rankwatch.frameworks.torch.layout import Fragment
from rankwatch.frameworks.torch.replicas import in_process_group
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety import guard
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import StepRecord
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors import Measurement, capturing, measure

_CHECK = "first-layer gradients before reduction"
_TENSORS = 2
_SMALL_ELEMENTS = 16_384
_MAX_READINGS = 512


@functools.cache
def latest_local_gradients(_recorder: Recorder) -> deque[tuple[str, Measurement]]:
    """Those of the step under way, by the weight's name."""
    return deque(maxlen=_MAX_READINGS)


class LocalGradients(Probe):
    name = "local gradient"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        torch_source(recorder).on_refresh.append(guarded(self.part)(self._choose))
        self._handles: list[Any] = []
        self._read = latest_local_gradients(recorder)
        self._ready_ns = 0
        self._clock = device_clock(recorder)

    def _choose(self) -> None:
        for handle in self._handles:
            handle.remove()
        trained = torch_source(self.recorder).accumulators()
        small = [each for each in trained if each.elements <= _SMALL_ELEMENTS]
        chosen = small[:_TENSORS] or trained[:1]
        self._handles = [register_first(each.leaf, self._hook(each.name, each.fragment)) for each in chosen]
        # An embedding's gradient comes later still, and that time is the rank's own too.
        if trained and trained[0] is not chosen[0] and in_process_group():
            self._handles.append(register_first(trained[0].leaf, self._hook(None, None)))

    def _hook(self, name: str | None, fragment: Fragment | None) -> Any:
        part, recorder = self.part, self.recorder

        # One function with the guard written out: backward has just emptied the caches.
        def hook(parameter: torch.Tensor) -> None:
            if torch.compiler.is_compiling() or part in guard.disabled or not recorder.is_open:
                return
            try:
                if (whole := parameter.grad) is None or (not whole.is_cpu and capturing()):
                    return
                self._ready_ns = time.time_ns()
                if self._clock.device is not None:
                    self._clock.note_local_gradient()
                if name is None:
                    return
                gradient = fragment.of(whole) if fragment else getattr(whole, "_local_tensor", whole)
                if gradient.numel() > _SMALL_ELEMENTS and gradient.layout is torch.strided:
                    gradient = gradient[: max(_SMALL_ELEMENTS * len(gradient) // gradient.numel(), 1)]
                # Sharding frameworks take the gradient away after each micro-batch, so each one counts.
                self._read.append((name, measure([gradient])))
            except Exception as error:
                guard.fail(part, error)

        # Otherwise saving the model warns that the hook is not saved with it.
        return torch.utils.hooks.unserializable_hook(hook)

    def step_end(self, step: Step) -> None:
        read = list(self._read)
        self._read.clear()
        if not read:
            if step.plan.details:
                self.recorder.coverage.miss(_CHECK, "no parameter got a gradient from backward")
            return
        local_seconds = (self._ready_ns - step.start_ns) / 1e9

        def complete(record: StepRecord) -> None:
            norms = {}
            for name, measurement in read:
                norms[name], is_finite = measurement.first_norm()
                if not is_finite and record.non_finite_local_gradient is None:
                    record.non_finite_local_gradient = name
            self.recorder.coverage.count(_CHECK, len(norms))
            record.local_seconds = local_seconds
            record.local_gradient_norm = math.hypot(*norms.values()) / (record.loss_scale or 1)

        step.defer(read[-1][1], complete)
