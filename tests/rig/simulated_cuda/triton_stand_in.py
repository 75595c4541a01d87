"""The C kernel in place of the two Triton programs. Our launcher, with its tables and copies, stays."""

import ctypes
import sys
import types

import ml_dtypes
import numpy as np

from rig.jobs import REPO

TRITON_FOLDER = str(REPO / ".venvs/triton-3.9.0")
LAUNCH_S, BYTES_PER_S = 5e-6, 2e12


def install(device, launches):
    # Hidden again afterwards, since torch would try to compile for the device with it.
    sys.path.insert(0, TRITON_FOLDER)
    from rankwatch.tensors import measure, triton_kernel, triton_programs

    sys.path.remove(TRITON_FOLDER)
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        del sys.modules[name]

    def memory(address, count, dtype, writes=False):
        size = int(count) * np.dtype(dtype).itemsize
        device.touch(ctypes.c_size_t(address), ctypes.c_size_t(size), writes)
        device.occupy(ctypes.c_double(size / BYTES_PER_S))
        return np.frombuffer((ctypes.c_char * size).from_address(address) if size else b"", dtype)

    def words(tensor, writes=False):
        return memory(tensor.data_ptr(), tensor.numel(), np.int64, writes).reshape(tensor.shape)

    def scan(grid, table, _tensors, first_chunk, rows, name, *_):
        """All of a tensor goes into the first row of its first chunk."""
        lines, out = words(table), words(rows, writes=True)
        out[2 * first_chunk : 2 * (first_chunk + grid)] = 0
        own = [line for line in lines[:-1].tolist() if line[1] and 0 <= line[2] - first_chunk < grid]
        stats = measure([memory(*line[:2], getattr(ml_dtypes, name, name)) for line in own]).stats()
        at, finite = [2 * line[2] for line in own], stats["count"] - stats["nans"] - stats["infs"]
        out[at, :4] = np.column_stack([stats[field] for field in ("count", "nans", "infs", "zeros")])
        out[at, 4:8] = stats["fingerprint"].view(np.int64)
        sums = stats["min"], stats["max"], np.nan_to_num(stats["mean"]) * finite, stats["norm"] ** 2
        out[at, 8:] = np.column_stack(sums).view(np.int64)

    def join(_grid, table, rows, results, *_):
        lines = words(table)[:-1]
        words(results, writes=True)[:] = words(rows)[2 * lines[:, 2]] * (lines[:, 1:2] > 0)

    class Program(triton_kernel.triton.JITFunction):
        def __init__(self, run):
            self._run = run

        def __getitem__(self, grid):
            launches.value += 1
            device.occupy(ctypes.c_double(LAUNCH_S))
            return lambda *arguments, **_: self._run(*grid, *arguments)

    constants = {name: value for name, value in vars(triton_programs).items() if name.isupper()}
    triton_kernel.programs = types.SimpleNamespace(**constants, scan=Program(scan), join=Program(join))
