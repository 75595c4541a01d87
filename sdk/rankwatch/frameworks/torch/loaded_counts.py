"""The step count in loaded optimizer state. Fused and capturable optimizers keep it on the device."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from rankwatch.frameworks.torch.patching import observe
from rankwatch.safety.patching import on_success
from rankwatch.tensors import Later, read_later
from rankwatch.tensors.device import DeviceLost

# By the id of the optimizer. Each copy starts with the load, so it has long arrived when it is wanted.
_on_their_way: dict[int, Later] = {}


def follow_loads(part: str) -> None:
    observe(torch.optim.Optimizer, "load_state_dict", part, _on_load)


def count_in_state(optimizer: torch.optim.Optimizer) -> int:
    count = _count(optimizer)
    if not isinstance(count, torch.Tensor):
        return count if isinstance(count, int) else 0
    if count.is_cpu:
        return int(count)
    with contextlib.suppress(KeyError, DeviceLost, TimeoutError):
        return int(_on_their_way[id(optimizer)].value())
    return 0


def _on_load(optimizer: torch.optim.Optimizer, *_: Any, **__: Any) -> Callable[[Any], None]:
    def start_copy(_: Any) -> None:
        if isinstance(count := _count(optimizer), torch.Tensor) and count.is_cuda:
            if id(optimizer) not in _on_their_way:
                weakref.finalize(optimizer, _on_their_way.pop, id(optimizer), None).atexit = False
            _on_their_way[id(optimizer)] = read_later(count)

    return on_success(start_copy)


def _count(optimizer: torch.optim.Optimizer) -> Any:
    state = next(iter(optimizer.state.values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    is_odd = isinstance(count, torch.Tensor) and (type(count) is not torch.Tensor or count.numel() != 1)
    return None if is_odd else count
