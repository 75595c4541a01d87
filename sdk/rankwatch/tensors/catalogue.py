"""The catalogue of a job's tensors: which to read and under what names, worked out once.

It holds no tensor and no address. Each reading gathers the live objects anew, and the catalogue only says
which of them make up a table. So what is out of date can at worst be a name, and then it is listed again.
"""

import itertools
import operator
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors.measurement import Measurement, measure

# One for each optimizer, and there may be an optimizer for each parameter.
_MAX_ENTRIES = 4096


class Watched(NamedTuple):
    info: TensorInfo
    tensor: Any


class Listing:
    """The rows of one table."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        self.infos = [each.info for each in watched]
        self.replicated = sum(info.replicas is not None for info in self.infos)
        self.has_shards = any(info.shard for info in self.infos)
        # Given when it is first recorded: each row's id, -1 for none, and all of them packed if none is -1.
        self.ids: np.ndarray | None = None
        self.packed_ids = b""


Reading = tuple[Listing, Measurement]


def read(watched: Sequence[Watched]) -> Reading:
    return Listing(watched), measure([each.tensor for each in watched])


class _Entry(NamedTuple):
    marks: Any
    types: list[type]
    # The positions of the rows among the gathered objects; None where they are the first ones, in order.
    positions: Sequence[int] | None
    outlines: bytes
    listing: Listing


class Catalogue:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def clear(self) -> None:
        self._entries.clear()

    def read(
        self, key: Hashable, gathered: list[Any], marks: Any, listed: Callable[[], list[Watched]]
    ) -> Reading:
        """`listed` is slow, and picks its tensors from `gathered`. It would pick and name the same while
        `marks` stay equal, and the objects keep their types, dtypes and sizes."""
        types = list(map(type, gathered))
        entry = self._entries.get(key)
        if entry is not None and entry.marks == marks and entry.types == types:
            if entry.positions is None:
                measurement = measure(gathered[: len(entry.listing.infos)])
            else:
                measurement = measure(list(map(gathered.__getitem__, entry.positions)))
            if measurement.outlines == entry.outlines:
                return entry.listing, measurement
        self._entries.pop(key, None)
        watched = listed()
        listing, measurement = read(watched)
        positions = _positions([each.tensor for each in watched], gathered)
        if (
            positions is not None
            and (measurement.outlines or not watched)
            and len(self._entries) < _MAX_ENTRIES
        ):
            is_prefix = all(map(operator.eq, positions, itertools.count()))
            self._entries[key] = _Entry(
                marks, types, None if is_prefix else positions, measurement.outlines, listing
            )
        return listing, measurement


def ids_of(objects: Sequence[Any]) -> "array[int]":
    """Packed, since a list of so many integers would take five times the memory."""
    return array("Q", map(id, objects))


def _positions(tensors: list[Any], gathered: list[Any]) -> Sequence[int] | None:
    """The first place of each tensor. None if one is not there."""
    known, first = np.unique(np.frombuffer(ids_of(gathered), np.uint64), return_index=True)
    wanted = np.frombuffer(ids_of(tensors), np.uint64)
    at = np.searchsorted(known, wanted)
    if (at == len(known)).any() or (known[at] != wanted).any():
        return None
    return array("I", first[at].astype(np.uint32).tobytes())
