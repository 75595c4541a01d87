"""Finds a model's repeated layers, and the parameters that come before, in and after them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.layout import local

HEAD, TAIL = "head", "tail"

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Part(NamedTuple):
    """A layer's name, or HEAD or TAIL, in one chunk."""

    chunk: int
    name: str


def find_layers(root: nn.Module, names: Mapping[int, str], chosen: Sequence[str]) -> list[nn.Module]:
    """`chosen` names the modules whose children they are. Without it, the model's structure decides."""
    if chosen:
        containers = [module for module in root.modules() if names.get(id(module)) in chosen]
    else:
        containers = list(_outermost(root, _repeats)) or list(_outermost(root, lambda _: True))
    return [child for container in containers for child in container.children()]


def _outermost(module: nn.Module, fits: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if isinstance(module, _CONTAINERS) and _weighted_children(module) and fits(module):
        yield module
        return
    for child in module.children():
        yield from _outermost(child, fits)


def _repeats(container: nn.Module) -> bool:
    children = [innermost(child) for child in _weighted_children(container)]
    # In `Sequential(embedding, Sequential(*blocks), head)` the layers are the inner ones.
    if any(
        isinstance(child, _CONTAINERS) and len(_weighted_children(child)) > len(children)
        for child in children
    ):
        return False
    # A pipeline stage may hold a single layer, whose own parts are not the layers.
    is_list = not isinstance(container, nn.Sequential)
    return is_list or max(Counter(map(type, children)).values()) > 1


def _weighted_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def parameter_bytes(
    chunk: int, root: nn.Module, layers: Mapping[int, Part], optimizers: Iterable[Any]
) -> Counter[Part]:
    """Weights, gradients and optimizer state. What is declared before the first layer is the head's."""
    states = {id(weight): state for optimizer in optimizers for weight, state in optimizer.state.items()}
    totals: Counter[Part] = Counter()
    seen: set[int] = set()
    outside = Part(chunk, HEAD)
    for module in root.modules():
        part = layers.get(id(module))
        for weight in module.parameters(recurse=part is not None):
            if id(weight) not in seen:
                seen.add(id(weight))
                state = [
                    each for each in states.get(id(weight), {}).values() if isinstance(each, torch.Tensor)
                ]
                held = [weight] * (1 + weight.requires_grad) + state
                totals[part or outside] += sum(map(tensor_bytes, held))
        if part:
            outside = Part(chunk, TAIL)
    return totals


def tensor_bytes(tensor: torch.Tensor) -> int:
    return local(tensor).numel() * tensor.element_size()
