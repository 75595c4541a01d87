"""Statistics from torch operations, for any device and dtype. Nothing here waits for a device.

That rules out `item`, `nonzero`, masks as indices, and tensors made from Python lists.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rankwatch.schema.tensors import STATS
from rankwatch.tensors.device import HostCopy
from rankwatch.tensors.fingerprint import word_layout
from rankwatch.tensors.rows import from_sums, merge, pieces

# Scratch memory is about 50 bytes an element. A CPU wants it in cache; an accelerator wants few launches.
_CPU_PIECE_ELEMENTS = 1 << 17
_DEVICE_PIECE_ELEMENTS = 1 << 21
_WORDS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


class TorchBatch:
    """Starts measuring tensors of one device. They are dense, or sparse COO and coalesced."""

    def __init__(self, tensors: list[Any]) -> None:
        self._counts = [tensor.numel() for tensor in tensors]
        self._ends: list[int] = []
        self._piece_counts: list[int] = []
        counts, sums = [], []
        for tensor in tensors:
            for flat, positions in _pieces_with_positions(tensor):
                values = _real_values(flat)
                kinds = [values.isnan().sum(), values.isinf().sum(), (values == 0).sum()]
                counts.append(torch.stack(kinds + _fingerprint(flat, positions)))
                sums.append(_sums(values))
                self._piece_counts.append(flat.numel())
            self._ends.append(len(counts))
        self._copy = HostCopy(torch.stack(counts), torch.stack(sums), are_ours=True) if counts else None

    def ready(self) -> bool:
        return self._copy is None or self._copy.ready()

    def rows(self) -> np.ndarray:
        parts = np.zeros(0, STATS)
        if self._copy is not None:
            counts, sums = self._copy.arrays()
            parts = from_sums(np.column_stack([self._piece_counts, counts]), sums)
        rows = np.zeros(len(self._counts), STATS)
        for index, stored in enumerate(np.split(parts, self._ends[:-1])):
            # The zeros that a sparse tensor leaves out. They add nothing to a fingerprint.
            implied = np.zeros(1, STATS)
            implied["count"] = implied["zeros"] = self._counts[index] - int(stored["count"].sum())
            rows[index] = merge(np.concatenate([stored, implied]))
        return rows


def piece_count(tensor: Any) -> int:
    """About how many pieces a tensor of an accelerator is read in. Each takes some 60 launches."""
    return -(-(tensor.values() if tensor.is_sparse else tensor).numel() // _DEVICE_PIECE_ELEMENTS)


def _pieces_with_positions(tensor: Any) -> Iterator[tuple[Any, Any]]:
    """Contiguous runs of the stored elements, each with its elements' flat indices in the tensor."""
    limit = _CPU_PIECE_ELEMENTS if tensor.is_cpu else _DEVICE_PIECE_ELEMENTS
    stored = tensor.values() if tensor.is_sparse else tensor
    if not stored.numel():
        return
    start = 0
    for piece in pieces(stored, limit):
        positions = torch.arange(start, start + piece.numel(), device=tensor.device)
        start += piece.numel()
        if tensor.is_sparse:
            positions = _dense_positions(tensor, positions)
        flat = piece.resolve_conj().resolve_neg().contiguous()
        # A lone element counts as contiguous with any stride, but can be viewed as words only with stride 1.
        yield flat.as_strided((flat.numel(),), (1,)), positions


def _dense_positions(sparse: Any, value_positions: Any) -> Any:
    block = math.prod(sparse.shape[sparse.sparse_dim() :])
    entries = value_positions // block
    positions = torch.zeros_like(entries)
    for size, indices in zip(sparse.shape, sparse.indices(), strict=False):
        positions = positions * size + indices[entries]
    return positions * block + value_positions % block


def _real_values(flat: Any) -> Any:
    has_float64 = flat.device.type != "mps"
    if not flat.is_complex():
        return flat.to(torch.float64 if has_float64 else torch.float32)
    values = flat.to(torch.complex128 if has_float64 else torch.complex64)
    return values.abs().masked_fill(values.isnan(), math.nan)


def _sums(values: Any) -> Any:
    low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    limits = torch.finfo(values.dtype)
    scale = torch.maximum(-low, high).clamp(limits.tiny, limits.max)
    # Scale only where squares could leave the range: the division rounds, which plain sums need not suffer.
    scale = scale.masked_fill((scale > limits.tiny**0.25) & (scale < limits.max**0.25), 1.0)
    finite /= scale
    return torch.stack([low, high, scale, finite.sum(), finite.square().sum()])


def _fingerprint(flat: Any, positions: Any) -> list[Any]:
    word_bits, per_element = word_layout(str(flat.dtype))
    words = flat.view(_WORDS[word_bits])
    if per_element > 1:
        within = torch.arange(per_element, device=flat.device)
        positions = (positions[:, None] * per_element + within).view(-1)
    mask = (1 << word_bits) - 1
    # Signed 64-bit arithmetic wraps just as unsigned does.
    wide = words.to(torch.int64).bitwise_and_(mask)
    sums = [wide.sum(), wide.mul_(positions).sum(), wide.mul_(positions).sum()]
    return [*sums, _xor(words).to(torch.int64) & mask]


def _xor(words: Any) -> Any:
    """Torch has no XOR reduction, so fold the upper half onto the lower until one word is left."""
    words = words.clone()
    count = words.numel()
    while count > 1:
        half = count // 2
        words[:half].bitwise_xor_(words[count - half : count])
        count -= half
    return words[0]
