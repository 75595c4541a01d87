"""Finds the module on whose behalf an operator is running."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from rankwatch.frameworks.torch.module_calls import ModuleCalls
from rankwatch.frameworks.torch.source import TorchSource

_MODULE_CALL = nn.Module._call_impl.__code__
# A weight reaches its product through a few casts, views and transposes.
_MAX_HOPS = 4


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def running_module(calls: ModuleCalls, source: TorchSource) -> str:
    """Empty where nothing tells, as in the backward of attention or of compiled code."""
    frame: FrameType | None = sys._getframe()
    # A module further out than the start of backward has only called that.
    while frame is not None and not frame.f_code.co_name.endswith("run_backward"):
        if frame.f_code is _MODULE_CALL and (name := calls.name_of(frame.f_locals.get("self"))):
            return name
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    if node is None or "Compiled" in node.name():
        return ""
    for following, _ in reversed(node.next_functions):
        if (leaf := _leaf(following)) is not None:
            names = (place.name for place in source.places if place.parameter() is leaf)
            return next(names, "").rpartition(".")[0]
    return ""


def _leaf(node: Any) -> Any:
    for _ in range(_MAX_HOPS):
        if node is None or len(node.next_functions) != 1:
            break
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
