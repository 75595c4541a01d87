"""What this process holds of a sharded array, and which other processes hold the same."""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax

from rankwatch.identity.replicas import replicas_of
from rankwatch.schema.copies import copy_name
from rankwatch.schema.tensors import Replicas, TensorInfo
from rankwatch.tensors.jax_kernel import Copy, LocalArray
from rankwatch.tensors.watched import Watched

# The start and stop along each dimension.
_Piece = tuple[tuple[int, int], ...]


class _Holding(NamedTuple):
    # For each copy, the device of each distinct piece, in the pieces' order.
    copies: list[tuple[Any, ...]]
    shape: tuple[int, ...]
    replicas: Replicas | None
    shard: bool
    offset: int | None


def describe(name: str, array: jax.Array) -> list[Watched]:
    if array.is_deleted():
        return []
    holding, local = _holding(array.sharding, array.shape), LocalArray(array)
    return [
        Watched(TensorInfo(copy_name(name, copy), array.dtype.name, *holding[1:]), Copy(local, devices))
        for copy, devices in enumerate(holding.copies)
    ]


@functools.lru_cache(maxsize=1024)
def _holding(sharding: Any, shape: tuple[int, ...]) -> _Holding:
    by_process: dict[int, dict[_Piece, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for device, index in sharding.devices_indices_map(shape).items():
        piece = tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
        by_process[device.process_index][piece].append(device)
    ours = by_process[jax.process_index()]
    pieces = sorted(ours)
    copies = list(zip(*(ours[piece] for piece in pieces), strict=False))
    replicas = replicas_of([process for process, held in by_process.items() if held.keys() == ours.keys()])
    if not pieces or not shape:
        return _Holding(copies, shape, replicas, shard=False, offset=None)

    piece_shape = sharding.shard_shape(shape)
    first_row, rows = pieces[0][0][0], len(pieces) * piece_shape[0]
    if piece_shape[1:] != shape[1:] or pieces[-1][0][1] != first_row + rows:
        held_shape = piece_shape if len(pieces) == 1 else (len(pieces), *piece_shape)
        return _Holding(copies, held_shape, replicas, shard=True, offset=None)
    if rows == shape[0]:
        return _Holding(copies, shape, replicas, shard=False, offset=None)
    return _Holding(copies, (rows, *shape[1:]), replicas, shard=True, offset=first_row * math.prod(shape[1:]))
