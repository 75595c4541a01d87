"""Launches the Triton programs: for any number of tensors, a launch for each dtype and one more."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
import triton

from rankwatch.tensors import triton_programs as programs
from rankwatch.tensors.device import HostCopy, made_current
from rankwatch.tensors.rows import from_sums
from rankwatch.tensors.torch_tensors import DTYPES

# 16 bytes for each thread, the widest load that there is.
SCAN_LANES, SCAN_OPTIONS = 1024, {"num_warps": 8, "enable_fp_fusion": True}
JOIN_LANES, JOIN_OPTIONS = 128, {"num_warps": 4, "enable_fp_fusion": True}


class TritonBatch:
    """Starts measuring contiguous tensors of one device. Those of one dtype should stand together.

    All is queued on the current stream, behind the writes before it and ahead of the update after it.
    """

    def __init__(self, tensors: list[Any]) -> None:
        device, width = tensors[0].device, programs.ROW.value
        if device.type != "cpu" and not isinstance(programs.scan, triton.JITFunction):
            raise RuntimeError(
                "TRITON_INTERPRET is set, and the interpreter cannot follow a device's addresses"
            )
        lines = _table(tensors)
        chunks = int(lines[-1, 2])
        with made_current(device):
            table = torch.from_numpy(lines)
            if device.type != "cpu":
                table = _uploaded(lines.tobytes(), device, torch.cuda.current_stream(device).cuda_stream)
            rows = torch.empty((2 * chunks + 1, width), dtype=torch.int64, device=device)
            results = torch.empty((len(tensors), width), dtype=torch.int64, device=device)
            first = 0
            for dtype, run in itertools.groupby(tensor.dtype for tensor in tensors):
                end = first + len(list(run))
                first_chunk, first = int(lines[first, 2]), end
                scan = programs.scan[(int(lines[end, 2]) - first_chunk,)]
                scan(
                    table,
                    len(tensors),
                    first_chunk,
                    rows,
                    DTYPES[dtype],
                    dtype.itemsize,
                    SCAN_LANES,
                    **SCAN_OPTIONS,
                )
            programs.join[(len(tensors),)](table, rows, results, JOIN_LANES, **JOIN_OPTIONS)
            self._copy = HostCopy(results, are_ours=True)

    def ready(self) -> bool:
        return self._copy.ready()

    def rows(self) -> np.ndarray:
        (results,) = self._copy.arrays()
        unscaled = np.insert(results[:, 8:].view(np.float64), 2, 1.0, axis=1)
        return from_sums(results[:, :8], unscaled)


@functools.lru_cache(maxsize=64)
def _uploaded(lines: bytes, device: Any, _stream: int) -> Any:
    """Weights and state stay where they are from step to step, so their tables are on the device already."""
    table = torch.frombuffer(bytearray(lines), dtype=torch.int64).view(-1, 3)
    # A copy from pageable memory would wait for the stream.
    return table.pin_memory().to(device, non_blocking=True)


def _table(tensors: list[Any]) -> np.ndarray:
    lines = np.zeros((len(tensors) + 1, 3), np.int64)
    addresses, counts = lines[:-1, 0], lines[:-1, 1]
    addresses[:] = [tensor.data_ptr() for tensor in tensors]
    counts[:] = [tensor.numel() for tensor in tensors]
    spans = addresses % programs.ALIGNMENT.value + [tensor.nbytes for tensor in tensors]
    lines[1:, 2] = np.cumsum(-(-spans // (SCAN_LANES * 4 * programs.LOADS_PER_CHUNK.value)))
    return lines
