"""The GPU kernel without a GPU: run in Triton's interpreter, and compiled for real targets."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from rankwatch.tensors import measure
from rig import triton_worker
from rig.tensor_cases import (
    ALL_DTYPES,
    FLOAT32_SUMS,
    VECTOR_DTYPES,
    arrays,
    assert_all_right,
    long_arrays,
    numpy_dtype,
    random_bits,
)

pytestmark = pytest.mark.frameworks
OTHER_DTYPES = [
    name
    for name in ALL_DTYPES
    if name not in VECTOR_DTYPES and name.startswith(("float8", "int", "uint", "bool"))
]


def worker(interpret, tmp_path_factory):
    assert triton_worker.TRITON_FOLDER.exists(), "run scripts/install/frameworks-triton.sh"
    settings = interpret, tmp_path_factory.mktemp("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), triton_worker.set_up, settings) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    yield from worker(True, tmp_path_factory)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    yield from worker(False, tmp_path_factory)


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_the_triton_kernel_is_right(dtype, interpreted):
    """The C kernel's cases in one launch, at every alignment."""
    found = arrays(dtype) + long_arrays(dtype, size=1100)
    rows = interpreted(triton_worker.rows_of, found, [index % 8 for index in range(len(found))])
    assert_all_right(rows, found, FLOAT32_SUMS)


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_whole_chunks_of_the_largest_words_are_right_at_full_width(dtype, interpreted):
    found = [np.full(131_100, -65504, numpy_dtype(dtype))]
    assert_all_right(interpreted(triton_worker.rows_of, found, [0], True), found, FLOAT32_SUMS)


def test_8_bit_and_integer_formats_are_right_in_one_batch(interpreted):
    """Each 8-bit format gets all its 256 values."""
    rng = np.random.default_rng(0)
    found = [
        np.arange(256, dtype=np.uint8).view(dtype)
        if dtype.itemsize == 1 and dtype != np.bool_
        else random_bits(rng, dtype, 1100 if dtype.itemsize == 8 else 70)
        for dtype in map(numpy_dtype, OTHER_DTYPES)
    ]
    rows = interpreted(triton_worker.rows_of, found, [index % 3 for index in range(len(found))])
    assert_all_right(rows, found, FLOAT32_SUMS)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu", "int8", "int64", "uint32"])
@pytest.mark.parametrize("capability", [80, 90])
def test_other_formats_compile_for_cuda_and_keep_subnormals(capability, dtype, compiled):
    built = compiled(triton_worker.assembly, ("cuda", capability, 32), dtype)
    assert built["cubin"].startswith(b"\x7fELF")
    assert ".ftz" not in built["ptx"]


def mixed_tensors():
    values = torch.randn(20, 10, generator=torch.Generator().manual_seed(0))
    large = values.repeat(2, 1).T
    return [
        values,
        values.bfloat16(),
        values.T,
        values.double(),
        values.T,
        values[2:],
        values.to_sparse(),
        large,
    ]


def assert_same_figures(rows, tensors):
    for row, expected in zip(rows, measure(tensors).stats(), strict=True):
        assert row["fingerprint"].tolist() == expected["fingerprint"].tolist()
        assert row.item()[:8] == pytest.approx(expected.item()[:8])


def test_after_its_trial_triton_takes_all_dtypes_in_as_few_batches_as_its_scratch_allows(interpreted):
    rows, launches, verdict = interpreted(triton_worker.measure_as_on_a_gpu, mixed_tensors())
    assert "passed its check" in verdict
    assert launches == [["torch.float32"] * 2, ["torch.float32", "torch.float32", "torch.bfloat16"]]
    assert_same_figures(rows, mixed_tensors())


@pytest.mark.parametrize(("fault", "reason"), [("no build", "did not build"), ("wrong", "results differed")])
def test_torch_operations_take_over_from_a_kernel_that_fails_its_trial(fault, reason, interpreted):
    rows, launches, verdict = interpreted(triton_worker.measure_as_on_a_gpu, mixed_tensors(), fault)
    assert verdict.startswith("GPU: torch operations")
    assert reason in verdict
    assert launches == []
    assert_same_figures(rows, mixed_tensors())


def test_the_interpreter_is_never_given_a_devices_addresses(interpreted):
    assert "TRITON_INTERPRET is set" in interpreted(triton_worker.refusal_of_a_device_pointer)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, None])
def test_it_compiles_for_cuda_with_wide_loads_and_keeps_subnormals(capability, dtype, compiled):
    built = compiled(triton_worker.assembly, ("cuda", capability, 32), dtype)
    assert built["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in built["ptx"]
    assert not re.search(r"\.ftz|\batom\.", built["ptx"])
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", built["ptx"])) == (4 if dtype else 0)


@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, None])
def test_it_compiles_for_rocm(dtype, compiled):
    assert compiled(triton_worker.assembly, ("hip", "gfx942", 64), dtype)["hsaco"].startswith(b"\x7fELF")
