"""What the loop's rules need to know of a model: its mode, and its buffers."""

import re
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.schema.tensors import Replicas

# Statistics that each rank keeps for itself by design: of normalisation, quantisation and load.
_OWN_STATISTICS = re.compile(r"running|(^|_)[uv]$|(min|max)_val|scale|amax|count|usage|tokens|cache|queue")
_MOST_BUFFERS = 16

# Its name, its owner, and the attribute there.
Buffer = tuple[str, "weakref.ref[nn.Module]", str]


def name_of(model: nn.Module) -> str:
    return type(innermost(model)).__name__


def is_wholly_in_eval(model: nn.Module) -> bool:
    return not any(module.training for module in innermost(model).modules())


def modal_layer(model: nn.Module) -> str:
    """The first layer that is known to work differently in eval mode."""
    for name, module in innermost(model).named_modules():
        kind, own = type(module).__name__, vars(module)
        rates = [
            own.get("p" if "Drop" in kind else "dropout"),
            own.get("attention_dropout"),
            own.get("drop_prob"),
        ]
        if own.get("track_running_stats") or any(type(rate) is float and rate > 0 for rate in rates):
            return f"{name} ({kind})" if name else kind
    return ""


def unshared_buffers(source: TorchSource) -> tuple[Replicas | None, list[Buffer]]:
    """The replicas of a wrapper that broadcasts no buffers, and those buffers."""
    for wrapper in source.wrappers():
        if not wrapper.broadcast_buffers and (replicas := source.replicas_under(wrapper)):
            return replicas, list(_trained_buffers(wrapper))[:_MOST_BUFFERS]
    return None, []


def _trained_buffers(wrapper: nn.Module) -> Iterator[Buffer]:
    for path, module in innermost(wrapper).named_modules():
        for attribute, buffer in module._buffers.items():
            name = f"{path}.{attribute}".lstrip(".")
            is_saved = attribute not in module._non_persistent_buffers_set
            is_own = _OWN_STATISTICS.search(attribute) or "Norm" in type(module).__name__
            is_values = type(buffer) is torch.Tensor and buffer.is_floating_point() and buffer.ndim
            if is_saved and is_values and not is_own and name not in wrapper.parameters_to_ignore:
                yield name, weakref.ref(module), attribute
