"""The operators that replay knows: their FLOPs, and when a call of one does not repeat exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

MATRIX, ATTENTION, CONVOLUTION = "matrix", "attention", "convolution"
DEVICES_WITH_ATOMICS = ("cuda",)

# What is left out, and why.
Obstacle = tuple[str, str]
_RANDOM = ("replay of attention with dropout", "it draws random numbers")
_UNORDERED = (
    "replay of transposed convolutions, and of backward in convolutions and attention",
    "on a GPU their additions have no fixed order, unless the job asks for deterministic algorithms",
)

_PLAIN_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
_SPECIAL_PRODUCTS = ("_int_mm", "_scaled_mm", "_scaled_mm_v2")
_GROUPED_PRODUCTS = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_ATTENTIONS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


class Operator:
    """One overload. `factors` are the positions of the arguments whose shapes decide its work."""

    def __init__(self, name: str, overload: Any, family: str, factors: tuple[int, ...]) -> None:
        self.name = name
        self.overload = overload
        self.run: Callable[..., Any] = overload._handle.redispatch_boxed
        self.family = family
        self.factors = factors
        self.is_backward = name.endswith("backward")
        self.is_in_place = name.endswith("_")
        self.has_blocks = name in _PLAIN_PRODUCTS
        self.is_grouped = name in _GROUPED_PRODUCTS
        self._positions = {each.name: index for index, each in enumerate(overload._schema.arguments)}

    def argument(self, name: str, args: tuple[Any, ...]) -> Any:
        """None for one that was left at its default."""
        position = self._positions.get(name, len(args))
        return args[position] if position < len(args) else None

    def flops(self, args: tuple[Any, ...], result: Any) -> int:
        """Counted as torch's FlopCounterMode does: two for each multiplication of a product."""
        shapes = [args[position].shape for position in self.factors]
        if self.family == MATRIX:
            left, right = shapes
            if self.is_grouped and len(left) > len(right):
                return int(2 * math.prod(left[-2:]) * right[-1])
            return int(2 * math.prod(left) * right[-1])
        if self.family == ATTENTION:
            query, key, value = shapes
            widths = 3 * query[-1] + 2 * value[-1] if self.is_backward else query[-1] + value[-1]
            return int(2 * math.prod(query[:-1]) * key[-2] * widths)
        image, weight = shapes
        output = args[0] if self.is_backward else result
        swept = image if self.argument("transposed", args) else output.shape
        passes = sum(self.argument("output_mask", args)[:2]) if self.is_backward else 1
        return int(2 * math.prod(swept) * math.prod(weight[1:]) * passes)

    def obstacle(self, args: tuple[Any, ...], device_type: str) -> Obstacle | None:
        if self.family == MATRIX:
            return None
        if self.argument("dropout_p", args):
            return _RANDOM
        # The forward of a transposed convolution is the backward of a plain one.
        if device_type in DEVICES_WITH_ATOMICS and (self.is_backward or self.argument("transposed", args)):
            is_ordered = torch.are_deterministic_algorithms_enabled()
            if self.family == CONVOLUTION:
                is_ordered = is_ordered or torch.backends.cudnn.deterministic
            elif torch.is_deterministic_algorithms_warn_only_enabled() or "cudnn" in self.name:
                is_ordered = False
            return None if is_ordered else _UNORDERED
        return None

    def results(self, args: tuple[Any, ...], returned: Any) -> list[torch.Tensor]:
        """Those of which every element is written. Attention also returns seeds and padded sums."""
        if self.is_grouped and self.argument("offs", args) is not None:
            left, right = args[:2]
            if left.dim() != right.dim():
                # What lies past the last group is never written, and the offsets are on the device.
                size = returned.shape[0 if left.dim() == 2 else 1]
                unused = torch.arange(size, device=returned.device) >= self.argument("offs", args)[-1]
                return [returned.masked_fill(unused[:, None] if left.dim() == 2 else unused, 0)]
        if isinstance(returned, torch.Tensor):
            return [returned]
        if self.family == CONVOLUTION:
            return list(filter(_is_given, map(_wanted, returned, self.argument("output_mask", args))))
        return list(filter(_is_given, returned[: 3 if self.is_backward else 1]))


def _wanted(tensor: Any, is_wanted: bool) -> Any:
    return tensor if is_wanted else None


def _is_given(tensor: Any) -> bool:
    return tensor is not None


@functools.cache
def operators() -> tuple[Operator, ...]:
    """Those that this version of torch has."""
    table: list[tuple[str, str, tuple[int, ...]]] = [
        (name, MATRIX, (1, 2) if "add" in name else (0, 1))
        for name in (*_PLAIN_PRODUCTS, *_SPECIAL_PRODUCTS, *_GROUPED_PRODUCTS)
    ]
    for name in _ATTENTIONS:
        table.append((name, ATTENTION, (0, 1, 2)))
        table.append((f"{name}_backward", ATTENTION, (1, 2, 3)))
    table += [("convolution", CONVOLUTION, (0, 1)), ("convolution_backward", CONVOLUTION, (1, 2))]
    found = []
    for name, family, factors in table:
        packet = getattr(torch.ops.aten, name, None)
        for variant in packet.overloads() if packet else ():
            overload = getattr(packet, variant)
            is_taken = torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "BackendSelect")
            # The `out` form of a convolution calls the plain one.
            if not is_taken and (family == MATRIX or variant == "default"):
                found.append(Operator(name, overload, family, factors))
    return tuple(found)
