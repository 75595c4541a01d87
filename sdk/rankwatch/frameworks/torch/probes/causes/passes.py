"""Follows each micro-batch from its loader through its backward pass, from the adapter's own hooks.

All of this runs on every step, so each method has the guard written out and makes few calls.
"""

import functools
import math
from typing import Any

import torch

from rankwatch.frameworks.torch.probes.causes.blocks import Blocks
from rankwatch.frameworks.torch.probes.causes.kept_batches import Copies, KeptBatches
from rankwatch.frameworks.torch.probes.causes.loaders import Fetched, Loaders
from rankwatch.frameworks.torch.probes.causes.tracing import Tracing
from rankwatch.frameworks.torch.probes.causes.values import PART, Held, Outline, held_in
from rankwatch.frameworks.torch.probes.local_gradients import latest_local_gradients
from rankwatch.safety import guard
from rankwatch.schema.steps import FORWARD
from rankwatch.session.recorder import Recorder
from rankwatch.settings.causes import KEEP_BATCHES
from rankwatch.tensors import Later

_MAX_PASSES = 1024
_MAX_GIVEN = 64

# A micro-batch's batch and loss.
Pass = tuple[Fetched | None, Later | None]


class Passes:
    """A micro-batch is one backward pass, and the forward passes since the one before."""

    def __init__(self, recorder: Recorder) -> None:
        self.kept = KeptBatches(recorder) if recorder.settings[KEEP_BATCHES] else None
        self.loaders = Loaders(recorder, self.kept.copy if self.kept else None)
        # Of the step under way: the first tensor that each forward pass was given, and its micro-batches.
        self.outlines: list[Outline] = []
        self.done: list[Pass] = []
        self._recorder = recorder
        self._blocks = Blocks(recorder)
        self._tracing = Tracing(recorder, self._blocks)
        self._local_gradients = latest_local_gradients(recorder)
        self._given: list[tuple[str, Held]] = []
        self._copies: Copies = []
        # Of the backward pass under way, if its gradients can tell of a NaN's origin.
        self._is_traced = self._on_device = False

    def note_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if PART in guard.disabled:
            return
        try:
            if self._blocks.is_stale:
                self._blocks.find()
            if not (found := held_in({**dict(enumerate(args)), **kwargs} if kwargs else args, "input")):
                return
            first: Any = kwargs.get("input_ids")
            if not isinstance(first, torch.Tensor):
                first = found[0][1]()
            is_data = first is not None and first.grad_fn is None and not first.is_nested
            if is_data and len(self.outlines) < _MAX_PASSES:
                self.outlines.append((first.shape, first.dtype))
            self._given = self._given[-_MAX_GIVEN:] + found
            if self.kept:
                self._copies = self.kept.copy(found)
        except Exception as error:
            guard.fail(PART, error)

    def before_backward(self, root: Any, loss: Later | None) -> None:
        """`loss` is the value of `root`, where that is one number."""
        if PART in guard.disabled:
            return
        try:
            blocks, step, number = self._blocks, self._recorder.step, len(self.done)
            # Lightning's step need not call the model.
            if blocks.is_stale and any(name == FORWARD for name, _, _ in step.phases):
                blocks.find()
            given, self._given = self._given, []
            if number < _MAX_PASSES:
                fetched = self.loaders.take(given)
                self.done.append((fetched, loss))
                if self.kept:
                    self.kept.hold(number, (fetched and fetched.copies) or self._copies)
                    self._copies = []
                if loss is not None:
                    self._is_traced, self._on_device = True, not root.is_cpu
                    if self._on_device:
                        self._tracing.copy_flags(number, loss, blocks.noted(), given)
                    elif not math.isfinite(loss.value()):
                        batch = [*(fetched.tensors if fetched else ()), *given]
                        self._tracing.search_forward(number, root, blocks.noted(), batch)
            if step.plan.details:
                blocks.review()
            blocks.notes.clear()
        except Exception as error:
            guard.fail(PART, error)

    def after_backward(self, outcome: Any) -> None:
        is_traced, self._is_traced = self._is_traced, False
        try:
            if self._tracing.recomputation:
                self._tracing.end_recomputation()
            if not is_traced or isinstance(outcome, BaseException) or PART in guard.disabled:
                return
            local = self._local_gradients[-1][1] if self._local_gradients else None
            if self._on_device:
                self._tracing.read_small_gradients(len(self.done) - 1, local)
            elif local is not None and local.is_whole and not local.first_norm()[1]:
                self._tracing.search_backward(len(self.done) - 1)
        except Exception as error:
            guard.fail(PART, error)


@functools.cache
def passes(recorder: Recorder) -> Passes:
    return Passes(recorder)
