"""Packed steps as arrays, for a reader that cannot afford a record for each step."""

import zlib

import msgspec
import numpy as np

from rankwatch.schema.agent import PackedSteps
from rankwatch_agent.store.packed_steps import _Column, _values


class StepColumns:
    """By the names of StepRecord's numeric fields, except that `end_ns` counts from `start_ns`."""

    def __init__(self, packed: PackedSteps) -> None:
        self.count = packed.count
        columns = msgspec.msgpack.decode(zlib.decompress(packed.columns), type=list[_Column])
        self._columns = {(column.field, column.key): column for column in columns}

    def keys(self, field: str) -> list[str]:
        """Of a field that is a dict."""
        return [key for name, key in self._columns if name == field and key is not None]

    def has(self, field: str, key: str | None = None) -> np.ndarray:
        """Whether each step has a value."""
        if (column := self._columns.get((field, key))) is None:
            return np.zeros(self.count, bool)
        return np.unpackbits(np.frombuffer(column.present, np.uint8), count=self.count).view(bool)

    def values(self, field: str, key: str | None = None) -> np.ndarray:
        """As floats, and NaN where a step has none."""
        values = np.full(self.count, np.nan)
        if column := self._columns.get((field, key)):
            values[self.has(field, key)] = _values(column)
        return values
