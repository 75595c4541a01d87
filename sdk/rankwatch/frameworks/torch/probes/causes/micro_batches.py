"""Counts what each step trains on, and records its micro-batches where the step stands out."""

import functools
import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.probes.causes.blocks import Blocks
from rankwatch.frameworks.torch.probes.causes.kept_batches import Copies, KeptBatches
from rankwatch.frameworks.torch.probes.causes.loaders import Fetched, Loaders
from rankwatch.frameworks.torch.probes.causes.tracing import Tracing
from rankwatch.frameworks.torch.probes.causes.values import Held, tensors_in
from rankwatch.frameworks.torch.probes.local_gradients import latest_local_gradients
from rankwatch.probes.standing_out import StandingOut
from rankwatch.schema.causes import MicroBatch
from rankwatch.schema.findings import Finding
from rankwatch.schema.steps import BACKWARD, FORWARD, OPTIMIZER, StepRecord
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.causes import KEEP_BATCHES
from rankwatch.tensors import Later

_MAX_PASSES = 1024
_MAX_GIVEN = 64
_MAX_INDICES = 4096
_TOKEN_TYPES = (torch.int64, torch.int32)


class _Pass(NamedTuple):
    fetched: Fetched | None
    loss: Later | None


class _StepInput:
    def __init__(self) -> None:
        # Of the first tensor that each forward pass was given.
        self.outlines: list[tuple[torch.Size, torch.dtype]] = []
        self.passes: list[_Pass] = []
        self.losses = self.copied_bytes = 0
        self.copies: Copies = []


class MicroBatches(Probe):
    """A micro-batch is one backward pass, and the forward passes since the one before."""

    name = "micro-batch"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._kept = KeptBatches(recorder) if recorder.settings[KEEP_BATCHES] else None
        self._blocks = Blocks(recorder, self.part)
        self._tracing = Tracing(recorder, self._blocks)
        self._loaders = Loaders(recorder, self.part, self._kept.copy if self._kept else None)
        self._local_gradients = latest_local_gradients(recorder)
        self._standing_out = StandingOut()
        self._input = _StepInput()
        self._given: list[tuple[str, Held]] = []
        self._copies: Copies = []
        # By training.
        self._passes_done: Counter[int] = Counter()
        self._in_backward = self._on_device = False
        # Inside the adapter's own wrapper, which has read the loss and keeps the compiler out.
        observe(torch.autograd, "backward", self.part, self._on_backward)

    def step_begin(self, step: Step) -> None:
        self.recorder.want_batches(True)

    def batch(self, origin: str, value: Any) -> None:
        if origin != "input":
            return
        if self._blocks.is_stale:
            self._blocks.find()
        if not (found := tensors_in(value, origin)):
            return
        first = value.get("input_ids")
        first = first if isinstance(first, torch.Tensor) else found[0][1]
        if first.grad_fn is None and not first.is_nested and len(self._input.outlines) < _MAX_PASSES:
            self._input.outlines.append((first.shape, first.dtype))
        self._given = [*self._given[-_MAX_GIVEN:], *[(name, weakref.ref(each)) for name, each in found]]
        if self._kept:
            self._copies = self._kept.copy(found)

    def _on_backward(self, tensors: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        recorder, step, taken = self.recorder, self.recorder.step, self._input
        # Reentrant checkpointing calls backward inside backward.
        if self._in_backward or not (recorder.is_open and recorder.in_phase(BACKWARD)):
            return None
        # Lightning's step need not call the model.
        if self._blocks.is_stale and any(name == FORWARD for name, _, _ in step.phases):
            self._blocks.find()
        notes, given, self._given = self._blocks.take(step.plan.details), self._given, []
        number = len(taken.passes)
        if number >= _MAX_PASSES or recorder.in_phase(OPTIMIZER):
            return None
        fetched = self._loaders.take(given)
        loss = step.losses[-1] if len(step.losses) > taken.losses else None
        taken.passes.append(_Pass(fetched, loss))
        taken.losses = len(step.losses)
        if self._kept:
            self._keep(self._kept, number, fetched.copies if fetched and fetched.copies else self._copies)
        root = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        if not isinstance(root, torch.Tensor):
            return None
        self._on_device = not root.is_cpu
        if loss is not None and self._on_device:
            self._tracing.copy_flags(number, loss, notes, given)
        elif loss is not None and not math.isfinite(loss.value()):
            self._tracing.search_forward(number, root, notes, [*(fetched.tensors if fetched else ()), *given])
        self._in_backward = True
        return self._after_backward

    def _after_backward(self, outcome: Any) -> None:
        self._in_backward = False
        self._tracing.after_search()
        if isinstance(outcome, BaseException):
            return
        number, read = len(self._input.passes) - 1, self._local_gradients
        if self._on_device:
            self._tracing.read_small_gradients(number)
        elif read and read[-1][1].is_whole and not read[-1][1].first_norm()[1]:
            self._tracing.search_backward(number)

    def _keep(self, kept: KeptBatches, number: int, copies: Copies) -> None:
        taken, self._copies = self._input, []
        if size := kept.hold(copies, taken.copied_bytes):
            taken.copied_bytes += size
            taken.copies += [(f"{number}.{name}", each) for name, each in copies]

    def step_end(self, step: Step) -> None:
        taken, self._input = self._input, _StepInput()
        step.defer(None, functools.partial(self._complete, self.recorder.training, taken))

    def _complete(self, training: int, taken: _StepInput, record: StepRecord) -> None:
        _count(taken, record)
        first = self._passes_done[training]
        self._passes_done[training] += len(taken.passes)
        height = self._standing_out.judge(training, record)
        if height and taken.passes:
            room = _MAX_INDICES // len(taken.passes)
            record.micro_batches = [
                _describe(at, first + at, each, room, record) for at, each in enumerate(taken.passes)
            ]
        if self._kept:
            self._kept.release(taken.copied_bytes)
            if height == "leap":
                record.batch_file = self._kept.save(training, record.step, taken.copies)

    def new_findings(self, findings: list[Finding]) -> None:
        if self._kept:
            self._kept.claim(findings)


def _count(taken: _StepInput, record: StepRecord) -> None:
    outlines = taken.outlines or [
        each.fetched.outline for each in taken.passes if each.fetched and each.fetched.outline
    ]
    if not outlines or not outlines[0][0]:
        return
    # A second model's input, such as a generator's noise, is no further sample.
    first, dtype = outlines[0]
    shapes = [shape for shape, kind in outlines if (len(shape), kind) == (len(first), dtype)]
    record.samples = sum(shape[0] for shape in shapes)
    record.input_elements = sum(map(math.prod, shapes))
    if dtype in _TOKEN_TYPES and len(first) == 2:
        record.tokens = record.input_elements


def _describe(number: int, position: int, one: _Pass, room: int, record: StepRecord) -> MicroBatch:
    loss = one.loss.value() / (record.loss_scale or 1) if one.loss else None
    if one.fetched is None:
        return MicroBatch(number, position, loss=loss)
    sampled = one.fetched.indices
    try:
        is_many = hasattr(sampled, "__len__")
        indices = list(map(operator.index, itertools.islice(sampled, room) if is_many else [sampled]))
    except TypeError:
        # A stream's sampler gives None, and a user's may give any keys.
        indices = []
    return MicroBatch(
        number, one.fetched.position, True, [each for each in indices if abs(each) < 2**63], loss
    )
