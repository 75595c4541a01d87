"""What a table's rows mean. A rank sends the same ids on every step, so this is worked out once."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from rankwatch.schema.tensors import Replicas, TensorInfo

T = TypeVar("T")

# Stands for a tensor whose name was lost.
UNKNOWN = TensorInfo("", "", ())


class Slots:
    """Numbers the names of a job's tensors, so that detectors can keep their histories in arrays."""

    def __init__(self) -> None:
        self._numbers = {UNKNOWN.name: 0}
        self.names = [UNKNOWN.name]

    def of(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self._number(name) for name in names], np.intp)

    def _number(self, name: str) -> int:
        number = self._numbers.setdefault(name, len(self.names))
        if number == len(self.names):
            self.names.append(name)
        return number


class PerTensor:
    """Columns with a row for each slot, which start at zero."""

    def __init__(self, slots: Slots, **columns: Any) -> None:
        self._slots = slots
        self._columns = {name: np.zeros(0, dtype) for name, dtype in columns.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        column = self._columns[name]
        if (missing := len(self._slots.names) - len(column)) > 0:
            more = np.zeros((missing, *column.shape[1:]), column.dtype)
            column = self._columns[name] = np.concatenate([column, more])
        return column


class Layout:
    def __init__(self, tensors: list[TensorInfo], slots: Slots) -> None:
        self.tensors = tensors
        self.slots = slots.of(tensor.name for tensor in tensors)
        self._derived: dict[Callable[..., Any], Any] = {}

    def derive(self, function: Callable[[list[TensorInfo]], T]) -> T:
        """The function's result for these tensors, computed once."""
        if function not in self._derived:
            self._derived[function] = function(self.tensors)
        result: T = self._derived[function]
        return result


class Group(NamedTuple):
    replicas: Replicas
    rows: np.ndarray
    tensors: list[TensorInfo]
    key: bytes


def replica_groups(tensors: list[TensorInfo]) -> list[Group]:
    rows: dict[Replicas, list[int]] = defaultdict(list)
    for row, tensor in enumerate(tensors):
        if tensor.replicas:
            rows[tensor.replicas].append(row)
    members = {replicas: [tensors[row] for row in own] for replicas, own in rows.items()}
    return [Group(replicas, np.array(rows[replicas]), own, key_of(own)) for replicas, own in members.items()]


def key_of(tensors: list[TensorInfo]) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(tensors))
