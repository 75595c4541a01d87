"""`measure`: hands each tensor to the fastest kernel that can read it."""

import functools
import importlib
import os
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwatch.schema.tensors import STATS
from rankwatch.tensors import native
from rankwatch.tensors.numpy_kernel import measure_array
from rankwatch.tensors.rows import TimedBatch, Unreadable

# In a STATS row.
_NORM_NANS_INFS, _NORM_AT = struct.Struct("<dQQ"), 32


class Measurement:
    """The figures of some tensors, which an accelerator may still be working on."""

    __slots__ = ("_pending", "device_seconds", "outlines", "packed", "skipped", "versions")

    def __init__(
        self,
        packed: bytearray,
        pending: list[tuple[list[int], TimedBatch]],
        skipped: dict[int, str],
        outlines: bytes = b"",
        versions: bytes = b"",
    ) -> None:
        # The rows, left as bytes: a call into numpy would cost the training thread more than a small tensor.
        self.packed = packed
        self._pending = pending
        # The reason for each input that was not measured, by its index. Its row is zero.
        self.skipped = skipped
        # Of torch tensors, where the C kernel is there: each one's dtype and size, and its count of writes.
        self.outlines = outlines
        self.versions = versions
        # What an accelerator spent on it. Known once `stats` has returned.
        self.device_seconds = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether `packed` has every input's row already."""
        return not (self._pending or self.skipped)

    def ready(self) -> bool:
        """Whether `stats` would return at once."""
        return not self._pending or all(batch.ready() for _, batch in self._pending)

    def stats(self) -> np.ndarray:
        """A STATS row for each input. Raises TimeoutError if a device hangs."""
        rows = np.frombuffer(self.packed, STATS)
        for indices, batch in self._pending:
            rows[indices] = batch.rows()
            self.device_seconds += batch.device_seconds()
        self._pending = []
        return rows

    def first_norm(self) -> tuple[float, bool]:
        """Of the first input, and whether all of it is finite. Far quicker than `stats` for one row."""
        if self._pending:
            self.stats()
        norm, nans, infs = _NORM_NANS_INFS.unpack_from(self.packed, _NORM_AT)
        return norm, not (nans or infs)


def measure(tensors: Sequence[Any]) -> Measurement:
    """Reads tensors in CPU memory now, and queues the reading of the others on their current streams.

    It takes torch tensors and anything that `numpy.asarray` does, and keeps no reference to them.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        packed, outlines, versions = bytearray(len(tensors) * STATS.itemsize), b"", b""
    else:
        packed, outlines, versions, on_gpu, rest = _torch_routes().read_usual(tensors)
        if not (on_gpu or rest):
            return Measurement(packed, [], {}, outlines, versions)

    items: list[native.Item | None] = [None] * len(tensors)
    # Whatever owns the memory that `items` point to: another thread may drop it while the GIL is released.
    owners: list[Any] = []
    skipped: dict[int, str] = {}
    pending: list[tuple[list[int], TimedBatch]] = []
    arrays: Sequence[int] = range(len(tensors))
    if torch is not None:
        arrays = _torch_routes().route(tensors, on_gpu, rest, items, owners, pending, skipped)

    by_numpy = {}
    for index in arrays:
        try:
            # A framework that measures on its own devices, as JAX does.
            if start_batch := getattr(tensors[index], "start_batch", None):
                pending.append(([index], start_batch()))
                continue
            array = _as_array(tensors[index])
            items[index] = native.array_item(array)
            if items[index] is None:
                by_numpy[index] = measure_array(array)
            else:
                owners.append(array)
        except Unreadable as reason:
            skipped[index] = str(reason)

    native.fill_rows(items, packed, _threads_without_torch() if torch is None else torch.get_num_threads())
    for index, row in by_numpy.items():
        np.frombuffer(packed, STATS)[index] = row
    # What is no torch tensor has neither.
    return Measurement(packed, pending, skipped, *(() if arrays else (outlines, versions)))


@functools.cache
def _torch_routes() -> Any:
    return importlib.import_module("rankwatch.tensors.torch_routes")


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unreadable(f"{type(value).__name__} that numpy cannot read") from error


def _threads_without_torch() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and len(asked) < 5 else 1


def kernel_name() -> str:
    """The kernel for float32, bfloat16 and float16 in CPU memory."""
    return f"c-{native.VARIANTS[0]}" if native.VARIANTS else "torch"


def describe_kernels() -> list[str]:
    """A line for each kind of device: which kernel serves it and, for a fallback, why.

    Where torch is imported and has a GPU, this builds the GPU kernel and waits for its check.
    """
    if native.MISSING:
        lines = [f"CPU: torch and numpy operations, which are far slower than the C kernel: {native.MISSING}"]
    else:
        lines = [f"CPU: the C kernel ({native.VARIANTS[0]})"]
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        from rankwatch.tensors.triton_trial import describe_kernel

        lines.append(describe_kernel(torch.device("cuda", torch.cuda.current_device())))
    return lines
