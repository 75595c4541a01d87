"""The Triton kernel on a real GPU. tensors/test_triton.py runs it in the interpreter."""

import pytest
import torch

from gpu.jobs import NEEDS_GPU, needs_real
from rankwatch.tensors import describe_kernels, measure, read_later, triton_trial
from rig.tensor_cases import (
    ALL_DTYPES,
    FLOAT32_SUMS,
    VECTOR_DTYPES,
    arrays,
    as_tensor,
    assert_all_right,
    long_arrays,
)

pytestmark = NEEDS_GPU


@pytest.fixture(autouse=True)
def trusted_triton():
    assert "passed its check" in describe_kernels()[-1]


def keep_the_gpu_busy():
    """For about five seconds, which outlasts what a crowded host queues meanwhile."""
    torch.cuda._sleep(10_000_000_000)


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype_is_right(dtype):
    found = arrays(dtype) + (long_arrays(dtype, size=300_007) if dtype in VECTOR_DTYPES else [])
    tensors = [as_tensor(array.copy()).cuda() for array in found]
    assert_all_right(measure(tensors).stats(), found, FLOAT32_SUMS)
    unaligned = [array[1:] for array in found]
    assert_all_right(measure([tensor[1:] for tensor in tensors]).stats(), unaligned, FLOAT32_SUMS)


@needs_real("Triton, whose arithmetic this is")
def test_positions_beyond_32_bits_are_right():
    tensor = torch.zeros(2**31 + 9, dtype=torch.bfloat16, device="cuda")
    tensor[-1] = 1
    position, word = 2**31 + 8, 0x3F80
    expected = [word, position * word, position**2 * word % 2**64, word]
    assert measure([tensor]).stats()["fingerprint"].tolist() == [expected]


def test_measuring_is_ordered_between_writes_and_waits_for_none():
    tensors = [torch.zeros(300, 1000, device="cuda", dtype=dtype).T for dtype in (torch.half, torch.double)]
    tensors.append(torch.zeros(1, device="cuda"))
    # The first call loads kernels and allocates pinned memory.
    measure(tensors).stats()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch._foreach_add_(tensors, 1)
            keep_the_gpu_busy()
            together, alone, later = measure(tensors), measure(tensors[2:]), read_later(tensors[2])
            torch._foreach_add_(tensors, 1)
            triton_trial.Trial(tensors[0].device, torch.half)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not (together.ready() or alone.ready() or later.ready())
    assert [*together.stats()["max"], *alone.stats()["max"], later.value()] == [1] * 5
    assert together.device_seconds > 0


@needs_real("graph capture")
def test_nothing_is_captured_into_a_graph():
    tensor = torch.ones(100_000, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor += 1
        skipped = measure([tensor]).skipped
    assert skipped == {0: "a CUDA graph was being captured"}
