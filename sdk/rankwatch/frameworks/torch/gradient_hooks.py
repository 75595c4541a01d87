"""Reads gradients as backward produces them, before any reduction. The hooks last for one phase."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from rankwatch.frameworks.torch.layout import Accumulator, Fragment
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import DETAILS
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.recorder import Recorder
from rankwatch.session.tables import Readings
from rankwatch.tensors import measure
from rankwatch.tensors.watched import dtype_name


class GradientHooks:
    def __init__(self, recorder: Recorder, part: str) -> None:
        self._recorder = recorder
        self._read = guarded(part)(self._read_now)
        self._handles: list[RemovableHandle] = []
        self._readings: list[Readings] = []

    def on_arrival(self, name: str, tensor: torch.Tensor, fragment: Fragment | None = None) -> None:
        """Read the gradient that this backward pass has for the tensor."""
        hook = unserializable_hook(lambda gradient: self._read(name, gradient, fragment))
        self._handles.append(tensor.register_hook(hook))

    def on_accumulation(self, accumulator: Accumulator) -> None:
        """Read the sum of the step's backward passes so far."""
        name, leaf, _, fragment = accumulator
        hook = unserializable_hook(lambda accumulated: self._read(name, accumulated.grad, fragment))
        self._handles.append(register_first(leaf, hook))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def take(self) -> list[Readings]:
        """In the order in which backward reached them."""
        readings, self._readings = self._readings, []
        return readings

    def _read_now(self, name: str, gradient: Any, fragment: Fragment | None) -> None:
        if gradient is not None:
            began = time.perf_counter()
            info = TensorInfo(name, dtype_name(gradient.dtype), ())
            self._readings.append(
                Readings([info], measure([fragment.of(gradient) if fragment else gradient]))
            )
            self._recorder.spend(DETAILS, time.perf_counter() - began)


def register_first(leaf: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
    """Ahead of other hooks: DeepSpeed's reduces the gradient and then frees it."""
    handle = leaf.register_post_accumulate_grad_hook(hook)
    hooks = leaf._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle


def latest_of_each(readings: list[Readings]) -> list[Readings]:
    return list({each.infos[0].name: each for each in readings}.values())
