"""Many steps of one rank as compressed columns, in about a sixth of the space."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import numpy as np

from rankwatch.schema.agent import PackedSteps
from rankwatch.schema.steps import StepRecord

# Seven digits are more than a clock gives. Losses and norms stay exact, since runs are compared by them.
_DURATIONS = ("seconds", "local_seconds")


class _Column(msgspec.Struct, array_like=True):
    field: str
    # Of a field that is a dict.
    key: str | None
    # A bit for each step that has a value.
    present: bytes
    # Empty for values in MessagePack. Whole numbers are stored as differences.
    dtype: str
    values: bytes


def pack_steps(steps: Sequence[StepRecord], with_phases: Collection[int]) -> PackedSteps:
    """`with_phases` are positions in `steps`. The others keep only which phase opens them."""
    cells: dict[tuple[str, str | None], dict[int, Any]] = defaultdict(dict)
    for at, step in enumerate(steps):
        row = msgspec.structs.asdict(step)
        row["end_ns"] -= step.start_ns
        if at not in with_phases:
            row["phases"] = [(name, 0, 0) for name, start, _ in step.phases[:1] if not start]
        for field, value in row.items():
            for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
                if each is not None:
                    cells[field, key][at] = each
    columns = [_column(field, key, values, len(steps)) for (field, key), values in cells.items()]
    return PackedSteps(count=len(steps), columns=zlib.compress(msgspec.msgpack.encode(columns)))


def unpack_steps(packed: PackedSteps) -> list[StepRecord]:
    rows: list[dict[str, Any]] = [{} for _ in range(packed.count)]
    for column in msgspec.msgpack.decode(zlib.decompress(packed.columns), type=list[_Column]):
        places = np.flatnonzero(np.unpackbits(np.frombuffer(column.present, np.uint8))).tolist()
        field, key = column.field, column.key
        for at, value in zip(places, _values(column), strict=True):
            if key is None:
                rows[at][field] = value
            else:
                rows[at].setdefault(field, {})[key] = value
    for row in rows:
        row["end_ns"] += row["start_ns"]
    return msgspec.convert(rows, list[StepRecord])


def _column(field: str, key: str | None, cells: dict[int, Any], count: int) -> _Column:
    present, values = np.zeros(count, bool), list(cells.values())
    present[list(cells)] = True
    bits, types = np.packbits(present).tobytes(), set(map(type, values))
    if types == {int} and max(map(abs, values)) < 2**62:
        array = np.diff(np.array(values, "<i8"), prepend=0)
    elif types == {float}:
        array = np.array(values, "<f4" if field in _DURATIONS else "<f8")
    else:
        return _Column(field, key, bits, "", msgspec.msgpack.encode(values))
    # All first bytes, then all second ones: neighbouring steps differ in few of them.
    return _Column(
        field, key, bits, array.dtype.str, array.view(np.uint8).reshape(len(array), -1).T.tobytes()
    )


def _values(column: _Column) -> list[Any]:
    if not column.dtype:
        return msgspec.msgpack.decode(column.values)
    dtype = np.dtype(column.dtype)
    planes = np.frombuffer(column.values, np.uint8).reshape(dtype.itemsize, -1)
    array = np.frombuffer(planes.T.tobytes(), dtype)
    return (array.cumsum() if dtype.kind == "i" else array).tolist()
