"""The tensors in a batch, held weakly, and whether they are finite."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rankwatch.tensors import measure

PART = "the micro-batch probe"

_MAX_TENSORS = 16
_MAX_NESTING = 3
_PLAIN = frozenset((type(None), bool, int, float, str))

Held = weakref.ref[torch.Tensor]
Outline = tuple[torch.Size, torch.dtype]


def held_in(value: Any, name: str, depth: int = 0) -> list[tuple[str, Held]]:
    """Its tensors, under names such as `batch.labels` and `input.0`."""
    if isinstance(value, torch.Tensor):
        return [(name, weakref.ref(value))]
    if isinstance(value, (list, tuple)):
        items: Any = enumerate(value)
    elif type(value) is dict or isinstance(value, Mapping):
        items = value.items()
    else:
        return []
    found = []
    for key, item in itertools.islice(items, _MAX_TENSORS):
        if isinstance(item, torch.Tensor):
            found.append((f"{name}.{key}", weakref.ref(item)))
        elif type(item) not in _PLAIN and depth < _MAX_NESTING:
            found += held_in(item, f"{name}.{key}", depth + 1)
    return found[:_MAX_TENSORS]


def alive(held: Held) -> torch.Tensor | None:
    tensor = held()
    if tensor is not None:
        # Older versions of torch must be told when Python takes back a tensor that only autograd held.
        tensor._fix_weakref()
    return tensor


def are_finite(named: Sequence[tuple[str, torch.Tensor]]) -> list[bool | None]:
    """For tensors on the host. None where one cannot be read. Masks are made of infinities."""
    measurement = measure([tensor for _, tensor in named])
    rows = measurement.stats()
    return [
        None
        if at in measurement.skipped
        else not (rows["nans"][at] or (rows["infs"][at] and not is_mask(name)))
        for at, (name, _) in enumerate(named)
    ]


def first_not_finite(named: Sequence[tuple[str, torch.Tensor]]) -> str | None:
    named = [(name, tensor) for name, tensor in named if tensor.is_cpu]
    return next(
        (name for (name, _), is_finite in zip(named, are_finite(named), strict=True) if is_finite is False),
        None,
    )


def is_mask(name: str) -> bool:
    return "mask" in name or "attn_bias" in name
