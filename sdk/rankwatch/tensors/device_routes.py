"""Which kernel reads which tensor of one device, for all that the C kernel cannot read in place."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from rankwatch.schema.tensors import STATS
from rankwatch.tensors import native, triton_trial
from rankwatch.tensors.device import (
    NO_MEMORY,
    DeviceLost,
    HostCopy,
    capturing,
    is_device_error,
    record_event,
    seconds_between,
    wait_for,
)
from rankwatch.tensors.rows import Batch, TimedBatch, Unreadable
from rankwatch.tensors.torch_kernel import TorchBatch, piece_count
from rankwatch.tensors.torch_tensors import NATIVE_FORMATS, native_item

# ROCm devices are "cuda" too.
TRITON_DEVICES = ("cuda",)
# Up to this, one copy to the host is less work for the training thread than any kernel's launches.
_COPIED_BYTES = 1 << 16
# Triton reads contiguous memory. Copies of other tensors take no more than this at a time.
_SCRATCH_BYTES = 64 << 20
# Torch operations get no more at a time: about a billion elements, in 30,000 launches.
_MAX_PIECES = 512


def start_batch(tensors: list[Any], are_dense: bool = False) -> TimedBatch:
    """The tensors are `plain`, and all on one device. `are_dense`: each is known to have `dense_storage`."""
    first = tensors[0]
    if first.is_cuda and capturing():
        raise Unreadable("a CUDA graph was being captured")
    alone = len(tensors) == 1 and not first.is_sparse and not first.is_neg()
    try:
        if alone and first.dtype in NATIVE_FORMATS and first.nbytes <= _COPIED_BYTES:
            return CopiedBatch(first)
        return DeviceBatch(tensors, are_dense)
    except torch.cuda.OutOfMemoryError:
        raise Unreadable(NO_MEMORY) from None
    except RuntimeError as error:
        if is_device_error(error):
            raise Unreadable("the device had failed") from None
        raise


class CopiedBatch:
    """One small tensor, which the C kernel reads once it has reached the host."""

    def __init__(self, tensor: Any) -> None:
        self._copy = HostCopy(tensor.contiguous())

    def ready(self) -> bool:
        return self._copy.ready()

    def rows(self) -> np.ndarray:
        return native.measure_items([native_item(tensor) for tensor in self._copy.tensors()], threads=1)

    def device_seconds(self) -> float:
        return 0.0


class DeviceBatch:
    """Triton for what it takes, and torch operations for the rest, with the time that the device spent."""

    def __init__(self, tensors: list[Any], are_dense: bool) -> None:
        device = tensors[0].device
        by_dtype: dict[Any, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            by_dtype[tensor.dtype if are_dense or _suits_triton(tensor) else None].append(index)
        others = [
            index
            for dtype in list(by_dtype)
            if not _triton_takes(device, dtype)
            for index in by_dtype.pop(dtype)
        ]

        if device.type in TRITON_DEVICES and sum(piece_count(tensors[at]) for at in others) > _MAX_PIECES:
            raise Unreadable("too much to read with torch operations, where the Triton kernel was not in use")

        self._count = len(tensors)
        self._parts: list[tuple[list[int], Batch]] = []
        # Apple's backend waits for the device when it is asked for a time.
        began = None if device.type in ("cpu", "mps") else record_event(device, timed=True)
        if others:
            self._parts.append((others, TorchBatch([tensors[index] for index in others])))
        if by_dtype:
            self._start_triton([at for indices in by_dtype.values() for at in indices], tensors, are_dense)
        self._events = None if began is None else (began, record_event(device, timed=True))

    def _start_triton(self, indices: list[int], tensors: list[Any], are_dense: bool) -> None:
        from rankwatch.tensors.triton_kernel import TritonBatch

        if are_dense:
            self._parts.append((indices, TritonBatch([tensors[index] for index in indices])))
            return
        runs: list[list[int]] = [[]]
        scratch_bytes = 0
        for index in indices:
            copied_bytes = 0 if tensors[index].is_contiguous() else tensors[index].nbytes
            scratch_bytes += copied_bytes
            if scratch_bytes > _SCRATCH_BYTES:
                runs.append([])
                scratch_bytes = copied_bytes
            runs[-1].append(index)
        for run in runs:
            self._parts.append((run, TritonBatch([tensors[index].contiguous() for index in run])))

    def ready(self) -> bool:
        return all(batch.ready() for _, batch in self._parts)

    def rows(self) -> np.ndarray:
        rows = np.zeros(self._count, STATS)
        for indices, batch in self._parts:
            rows[indices] = batch.rows()
        return rows

    def device_seconds(self) -> float:
        if self._events is not None:
            wait_for(self._events[1])
            with contextlib.suppress(DeviceLost):
                return seconds_between(self._events[0], self._events[1:])[0]
        return 0.0


def _triton_takes(device: Any, dtype: Any) -> bool:
    is_known = device.type in TRITON_DEVICES and dtype in triton_trial.ALL_DTYPES
    return is_known and triton_trial.trial(device, dtype).settle()


def _suits_triton(tensor: Any) -> bool:
    if tensor.is_sparse or tensor.is_neg():
        return False
    return tensor.is_contiguous() or tensor.nbytes <= _SCRATCH_BYTES
