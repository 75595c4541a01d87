"""Where tensors come from, and the ids that stand for their names on the wire."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwatch.schema.tensors import TensorInfo, TensorNames
from rankwatch.tensors.catalogue import Reading, read
from rankwatch.tensors.catalogue import Watched as Watched

# Activations of varying shape could otherwise take a new id on every step.
MAX_TENSOR_IDS = 200_000
_NAMES_PER_RECORD = 2048
MASTER = "master"
ALL = slice(None)


class Optimized(NamedTuple):
    """A parameter, or this rank's part of it, as an optimizer holds it."""

    info: TensorInfo
    # Cut to this part. It has the key `MASTER` where the optimizer updates a copy of the weights.
    state: Mapping[str, Any]
    group: Mapping[str, Any]
    optimizer: Any

    def local(self, tensor: Any) -> Any:
        """This rank's part of a state tensor."""
        return tensor

    def watched(self, scalars: bool = False) -> list[Watched]:
        """The state tensors, named "<parameter>:<key>". Scalars are step counters and a scalar's moments."""
        watched, last, info = [], [], self.info
        for key, value in self.state.items():
            if ndim := getattr(value, "ndim", None):
                shape = shared_shape(self.local(value).shape)
                # Factored state, as Adafactor's, has no element for each of the parameter's.
                offset = info.offset if shape == info.shape else None
                name, dtype = f"{info.name}:{key}", dtype_name(value.dtype)
                watched.append(Watched(TensorInfo(name, dtype, shape, None, info.shard, offset), value))
            elif scalars and ndim == 0 and not isinstance(value, np.generic):
                last.append(Watched(TensorInfo(f"{info.name}:{key}", dtype_name(value.dtype), ()), value))
        return watched + last


# Thousands of tensors have a few shapes.
shared_shape = functools.lru_cache(maxsize=1024)(tuple)


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class TensorSource:
    """A framework's tensors under the user's names. It keeps no tensor alive, and starts no collective."""

    # For the coverage, when there is nothing to read.
    why_no_gradients = "no parameter had one at an update"
    why_no_state = "no optimizer with state was found"
    # Whether the counts that the kernel reads from torch's tensors tell the job's writes from faults.
    counts_writes = False

    def read_weights(self) -> Reading:
        return self._with_versions(self.weights())

    def read_state(self) -> Reading:
        return self._with_versions(self.state())

    def read_gradients(self, optimizer: Any) -> Reading:
        return read(self.gradients(optimizer))

    def read_unoptimized(self) -> Reading:
        return read(self.unoptimized())

    def _with_versions(self, watched: list[Watched]) -> Reading:
        listing, measurement = read(watched)
        if not (self.counts_writes and measurement.versions):
            measurement.versions = np.array(self.versions(watched), "<i8").tobytes()
        return listing, measurement

    def weights(self) -> list[Watched]:
        return []

    def gradients(self, optimizer: Any) -> list[Watched]:
        """Those that `optimizer` is about to apply; all of them when it is None."""
        return []

    def optimized(self, among: slice = ALL) -> list[Optimized]:
        """Each parameter once. Where the optimizer is sharded, only this rank's part of them."""
        return []

    def state(self) -> list[Watched]:
        return [each for optimized in self.optimized() for each in optimized.watched(scalars=True)]

    def parameter_groups(self) -> list[Mapping[str, Any]]:
        return []

    def unoptimized(self) -> list[Watched]:
        """The gradients of the trainable parameters that no optimizer holds, on any rank."""
        return []

    def versions(self, watched: Sequence[Watched]) -> list[int]:
        """The count of in-place writes to each tensor; empty where the framework keeps none."""
        return []

    def gradient_scale(self, optimizer: Any) -> Any:
        """The number or one-element tensor by which the gradients are still multiplied, or None."""
        return None


class TensorIds:
    """Knows a tensor by the 64-bit hash of its description, since a dict takes eight times the memory."""

    def __init__(self) -> None:
        # Sorted, and the id of each. The last stands for all that have no id, and ends every search.
        self._hashes, self._ids = np.array([np.iinfo(np.int64).max]), np.array([-1], np.int32)

    def assign(self, infos: Sequence[TensorInfo]) -> tuple[np.ndarray, list[TensorNames]]:
        """The id of each (-1 past the limit), and the records that announce the new ones."""
        hashes, first = np.fromiter(map(hash, infos), np.int64, len(infos)), len(self._ids) - 1
        ids = self._find(hashes)
        if first >= MAX_TENSOR_IDS or not len(unknown := np.flatnonzero(ids < 0)):
            return ids, []
        rows = unknown[np.sort(np.unique(hashes[unknown], return_index=True)[1])][: MAX_TENSOR_IDS - first]
        order = np.argsort(hashes[rows])
        places = self._hashes.searchsorted(hashes[rows[order]])
        self._hashes = np.insert(self._hashes, places, hashes[rows[order]])
        self._ids = np.insert(self._ids, places, first + order)
        return self._find(hashes), [
            TensorNames(first=first + at, tensors=[infos[row] for row in rows[at : at + _NAMES_PER_RECORD]])
            for at in range(0, len(rows), _NAMES_PER_RECORD)
        ]

    def _find(self, hashes: np.ndarray) -> np.ndarray:
        places = self._hashes.searchsorted(hashes)
        return self._ids[np.where(self._hashes[places] == hashes, places, -1)]
