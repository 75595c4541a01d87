"""Runs an operator, or a block of a matrix product, again without touching anything of the job's.

Everything here is called `unobserved`.
"""

import ctypes
import functools
from typing import Any

import torch

from rankwatch.frameworks.torch.probes.repeats.operators import Operator

# On a GPU, enough tiles to reach every multiprocessor.
BLOCK_EDGES = {"cpu": 128, "cuda": 2048}
# Libraries choose their kernel by the alignment of the result, up to this many bytes.
_ALIGNMENT = 256
_MM = torch.ops.aten.mm.default._handle.redispatch_boxed


def destination(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The job's tensor that the call writes to, if any."""
    return args[0] if operator.is_in_place else kwargs.get("out")


def overlaps_input(written: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """Whether an argument other than the tensor itself may change when it is written."""
    first, last = _extent(written)
    others = (_extent(each) for each in args if isinstance(each, torch.Tensor) and each is not written)
    return any(start < last and first < end for start, end in others)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + _span(tensor) * tensor.itemsize


def _span(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def span_bytes(tensor: torch.Tensor) -> int:
    return _span(tensor) * tensor.itemsize


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """New memory with the same strides and alignment."""
    memory = tensor.new_empty(_span(tensor) + _ALIGNMENT // tensor.itemsize)
    offset = (tensor.data_ptr() - memory.data_ptr()) % _ALIGNMENT // tensor.itemsize
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def run_whole(
    operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any], as_it_was: Any
) -> Any:
    """`as_it_was` is a copy of the destination from before the call, where the call also reads that."""
    written = destination(operator, args, kwargs)
    if written is not None:
        scratch = stand_in(written) if as_it_was is None else as_it_was
        args = tuple(scratch if each is written else each for each in args)
        kwargs = {name: scratch if each is written else each for name, each in kwargs.items()}
    return operator.run(keys, *args, **kwargs)


def run_block(keys: Any, left: Any, right: Any, turn: int) -> tuple[list[Any], list[Any]]:
    """A block of each factor, and their product twice.

    It is not compared with the job's result, for which the library may have added in another order.
    """
    edge = BLOCK_EDGES[left.device.type]
    if left.dim() == 3:
        left, right = left[turn % len(left)], right[turn % len(left)]
    rows, inner, columns = (_stretch(size, edge, turn) for size in (*left.shape, right.shape[1]))
    factors = [left[rows, inner], right[inner, columns]]
    return factors, [_MM(keys, *factors), _MM(keys, *factors)]


def _stretch(size: int, edge: int, turn: int) -> slice:
    start = turn % max(size // edge, 1) * edge
    return slice(start, start + edge)


def surely_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The quick answer for two dense results in host memory. False says nothing."""
    if not first.is_cpu or first.stride() != second.stride() or first.shape != second.shape:
        return False
    if not (first.is_contiguous() or _span(first) == first.numel()):
        return False
    return not _memcmp()(first.data_ptr(), second.data_ptr(), first.nbytes)


@functools.cache
def _memcmp() -> Any:
    # It keeps the GIL: getting that back from a busy thread takes longer than most comparisons.
    function = ctypes.PyDLL(None)["memcmp"]
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    return function
