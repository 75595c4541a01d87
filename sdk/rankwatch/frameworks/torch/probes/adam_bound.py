"""Measures m / √v against the bound that Adam's averages obey, whatever the gradients were.

By Cauchy-Schwarz, |m| ≤ C·√v with C = (1 - β1) / √((1 - β2)(1 - β1²/β2)).
"""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.layout import local
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.integrity import FIRST_MOMENT, MOMENT_BOUND, SECOND_MOMENT
from rankwatch.schema.steps import DETAILS
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Readings
from rankwatch.tensors import measure
from rankwatch.tensors.device import NO_MEMORY
from rankwatch.tensors.torch_tensors import dense_storage, unobserved
from rankwatch.tensors.watched import Optimized

# Others keep something else under the same keys.
_ADAMS = {"Adam", "AdamW", "NAdam", "RAdam", "SparseAdam", "FusedAdam", "DeepSpeedCPUAdam"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float64)
# It takes several passes and a temporary, so each check does one in so many tensors, and a window of each.
_TURNS, _MOST_TENSORS = 4, 128
_WINDOW_ELEMENTS = 1 << 20
# Below this, squares underflow.
_FLOOR = 1e-16
# Windows are taken together. A CPU wants the temporaries in cache; an accelerator wants few launches.
_CPU_GROUP_ELEMENTS, _DEVICE_GROUP_ELEMENTS = 1 << 16, 1 << 22
_CHECK = "Adam's bound"


class _Window(NamedTuple):
    info: TensorInfo
    first: torch.Tensor
    second: torch.Tensor


class AdamBound(Probe):
    name = "Adam bound"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._checks = 0
        # The lowest and highest of each beta so far: a schedule may change them.
        self._ranges = [[1.0, 0.0], [1.0, 0.0]]

    def before_first_update(self, step: Step) -> None:
        source = torch_source(self.recorder)
        count = len(source.places)
        turns = max(min(_TURNS, count), -(-count // _MOST_TENSORS), 1)
        lap, turn = divmod(self._checks, turns)
        self._checks += 1
        optimized = source.optimized(slice(turn, None, turns))
        one_of_each_group = {id(each.group): each for each in optimized}
        betas = {key: each.group["betas"] for key, each in one_of_each_group.items() if _is_adam(each)}
        adams = [each for each in optimized if id(each.group) in betas and SECOND_MOMENT in each.state]
        bound = self._bound({tuple(betas[id(each.group)]) for each in adams}) if adams else None
        if bound is None:
            return
        with unobserved():
            windows = [found for each in adams if (found := _window(each, lap))]
            try:
                readings = [_ratios(group, bound) for group in _groups(windows)]
            except torch.cuda.OutOfMemoryError:
                self.recorder.coverage.miss(_CHECK, NO_MEMORY)
                return
        if readings:
            self.recorder.tables.put(MOMENT_BOUND, step.number, readings)
            self.recorder.coverage.count(_CHECK, len(windows))

    def _bound(self, betas_in_use: set[tuple[Any, ...]]) -> float | None:
        for betas in betas_in_use:
            for seen, beta in zip(self._ranges, betas, strict=True):
                seen[:] = min(seen[0], beta), max(seen[1], beta)
        (low1, high1), (low2, high2) = self._ranges
        if high1**2 >= low2 or high2 >= 1:
            return None
        return (1 - low1) / math.sqrt((1 - high2) * (1 - high1**2 / low2))


def _is_adam(optimized: Optimized) -> bool:
    betas = optimized.group.get("betas", ())
    return (
        type(optimized.optimizer).__name__ in _ADAMS
        and len(betas) == 2
        and all(isinstance(beta, Real) for beta in betas)
    )


def _window(optimized: Optimized, lap: int) -> _Window | None:
    moments = [optimized.state.get(key) for key in (FIRST_MOMENT, SECOND_MOMENT)]
    first, second = (local(moment) for moment in moments)
    if any(dense_storage(each) is None or each.dtype not in _DTYPES for each in (first, second)):
        return None
    if first.shape != second.shape or first.device != second.device:
        return None
    if first.numel() > _WINDOW_ELEMENTS:
        start = lap % -(-first.numel() // _WINDOW_ELEMENTS) * _WINDOW_ELEMENTS
        first, second = (each.view(-1)[start : start + _WINDOW_ELEMENTS] for each in (first, second))
    return _Window(TensorInfo(optimized.info.name, "float32", ()), first, second)


def _groups(windows: list[_Window]) -> Iterator[list[_Window]]:
    group: list[_Window] = []
    elements = 0
    for window in windows:
        group.append(window)
        elements += window.first.numel()
        if elements >= (_CPU_GROUP_ELEMENTS if window.first.is_cpu else _DEVICE_GROUP_ELEMENTS):
            yield group
            group, elements = [], 0
    if group:
        yield group


def _ratios(windows: list[_Window], bound: float) -> Readings:
    infos, firsts, seconds = zip(*windows, strict=True)
    limits = torch._foreach_sqrt(seconds)
    torch._foreach_add_(limits, _FLOOR)
    torch._foreach_mul_(limits, bound)
    return Readings(list(infos), measure(torch._foreach_div(firsts, limits)))
