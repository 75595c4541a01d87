"""The C kernel, if this install has it. It reads CPU memory by address, so all that guards it is here."""

import importlib
from typing import Any

import numpy as np

from rankwatch.schema.tensors import STATS

# (address, count, format), with the shape and the strides in bytes after them unless it is contiguous.
Item = tuple[Any, ...]
MAX_AXES = 64

try:
    _native: Any = importlib.import_module("rankwatch.tensors._native")
    MISSING: str | None = None
except ModuleNotFoundError:
    _native, MISSING = None, "it was not compiled; install a C compiler and Python's headers, then reinstall"
except ImportError as error:
    _native, MISSING = None, f"it does not load: {error}"

# The instruction sets that this CPU has, fastest first.
VARIANTS: tuple[str, ...] = _native.VARIANTS if _native else ()
FORMATS: dict[str, int] = {name: code for code, name in enumerate(_native.FORMATS)} if _native else {}
_array_formats: dict[np.dtype, int | None] = {}


def array_item(array: np.ndarray) -> Item | None:
    """None for a dtype that the kernel does not take."""
    dtype = array.dtype
    if dtype.kind in "SUO" or dtype.names or not dtype.isnative:
        return None
    # Asking for a dtype's name takes longer than measuring a small array.
    if dtype not in _array_formats:
        _array_formats[dtype] = FORMATS.get(dtype.name)
    code = _array_formats[dtype]
    if code is None:
        return None
    item = array.ctypes.data, array.size, code
    return item if array.flags.c_contiguous else (*item, array.shape, array.strides)


def fill_rows(items: list[Item | None], rows: bytearray, threads: int, variant: int = 0) -> None:
    """Leaves the row of each None as it is. The caller keeps the memory alive."""
    if _native:
        _native.measure(items, rows, variant, threads)


def measure_items(items: list[Item | None], threads: int, variant: int = 0) -> np.ndarray:
    rows = bytearray(len(items) * STATS.itemsize)
    fill_rows(items, rows, threads, variant)
    return np.frombuffer(rows, STATS)


def _measure_none(
    objects: tuple[Any, ...], *_: Any
) -> tuple[bytearray, bytes, bytes, dict[int, Any], list[int]]:
    return bytearray(len(objects) * STATS.itemsize), b"", b"", {}, list(range(len(objects)))


measure_torch = _native.measure_torch if _native else _measure_none
