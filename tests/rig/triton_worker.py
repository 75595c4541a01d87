"""What the Triton tests run in a process of their own, since torch behaves differently beside Triton."""

import contextlib
import os
import sys
from unittest import mock

import torch

from rankwatch.tensors import device_routes, measure, torch_routes, triton_trial
from rig.jobs import REPO
from rig.tensor_cases import as_tensor

TRITON_FOLDER = REPO / ".venvs/triton-3.9.0"


def set_up(interpret, cache):
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), TRITON_CACHE_DIR=str(cache))
    sys.path.insert(0, str(TRITON_FOLDER))


def narrow():
    """The interpreter takes a millisecond for ten lanes of a reduction. Narrow programs also give short
    tensors many chunks."""
    return mock.patch.multiple("rankwatch.tensors.triton_kernel", SCAN_LANES=32, JOIN_LANES=4)


def rows_of(arrays, offsets, full_width=False):
    """Each array is put `offset` elements into a buffer that is otherwise full of set bits."""
    from rankwatch.tensors.triton_kernel import TritonBatch

    tensors = []
    for array, offset in zip(arrays, offsets, strict=True):
        buffer = torch.full(((array.size + 32) * array.itemsize,), 255, dtype=torch.uint8)
        tensors.append(buffer.view(getattr(torch, array.dtype.name))[offset : offset + array.size])
        tensors[-1].copy_(as_tensor(array))
    with contextlib.nullcontext() if full_width else narrow():
        return TritonBatch(tensors).rows()


@contextlib.contextmanager
def cpu_as_gpu():
    with (
        mock.patch.multiple(torch_routes, NATIVE_FORMATS={}, native_item=lambda tensor: None),
        mock.patch.multiple(device_routes, TRITON_DEVICES=("cpu",), _SCRATCH_BYTES=1000),
        mock.patch.dict(triton_trial.trials, clear=True),
    ):
        yield


def measure_as_on_a_gpu(tensors, fault=None):
    """The rows, the dtypes in each Triton batch after the trials, and what `doctor` would say."""
    from rankwatch.tensors import triton_kernel, triton_programs

    faults = {
        None: contextlib.nullcontext(),
        "no build": mock.patch.object(triton_programs, "scan", None),
        "wrong": mock.patch.object(
            triton_programs, "_weighted", lambda a, *_: (a.to(triton_programs.tl.int64),) * 3
        ),
    }
    with cpu_as_gpu(), faults[fault], mock.patch.object(triton_kernel, "JOIN_LANES", 4):
        verdict = triton_trial.describe_kernel(torch.device("cpu"))
        with mock.patch.object(triton_kernel, "TritonBatch", wraps=triton_kernel.TritonBatch) as batches:
            rows = measure(tensors).stats()
    launches = [[str(tensor.dtype) for tensor in call.args[0]] for call in batches.call_args_list]
    return rows, launches, verdict


def refusal_of_a_device_pointer():
    return triton_trial.Trial(torch.device("meta"), torch.float32).failure


def assembly(target, dtype):
    """Of `scan` for a dtype, or of `join` for None."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from rankwatch.tensors import triton_kernel as kernel
    from rankwatch.tensors.triton_programs import join, scan

    program, constants, options = (
        (
            scan,
            {"FORMAT": dtype, "BYTES": getattr(torch, dtype).itemsize, "LANES": kernel.SCAN_LANES},
            kernel.SCAN_OPTIONS,
        )
        if dtype
        else (join, {"LANES": kernel.JOIN_LANES}, kernel.JOIN_OPTIONS)
    )
    types = {"tensors": "i32", "first_chunk": "i32", **dict.fromkeys(constants, "constexpr")}
    source = ASTSource(program, {name: types.get(name, "*i64") for name in program.arg_names}, constants)
    return dict(triton.compile(source, GPUTarget(*target), dict(options)).asm)
