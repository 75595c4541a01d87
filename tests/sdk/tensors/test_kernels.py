"""Every kernel against the same reference."""

import numpy as np
import pytest
import torch

from rankwatch.tensors import native, numpy_kernel, torch_kernel
from rig.tensor_cases import (
    ALL_DTYPES,
    C_DTYPES,
    FLOAT32_SUMS,
    VECTOR_DTYPES,
    arrays,
    as_tensor,
    assert_all_right,
    assert_right,
    long_arrays,
    numpy_dtype,
    random_bits,
)


def by_c(found, variant=0, threads=1):
    return native.measure_items([native.array_item(array) for array in found], threads, variant)


def by_numpy(found):
    return [numpy_kernel.measure_array(array) for array in found]


def by_torch(found):
    return torch_kernel.TorchBatch([as_tensor(array) for array in found]).rows()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(numpy_kernel, "_PIECE_ELEMENTS", 1000)
    monkeypatch.setattr(torch_kernel, "_CPU_PIECE_ELEMENTS", 1000)


def test_the_c_kernel_is_built():
    """A build that fails is only a warning to pip, so this is where it shows."""
    assert native.MISSING is None
    assert list(native.FORMATS) == C_DTYPES


@pytest.mark.parametrize("variant", native.VARIANTS)
@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_each_instruction_set_is_right(dtype, variant):
    """AVX-512, AVX2 and the portable form, as far as this CPU has them."""
    found = arrays(dtype, seed=1) + arrays(dtype, seed=2)
    assert_all_right(by_c(found, native.VARIANTS.index(variant)), found)


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_long_runs_are_right_wherever_float32_sums_fail(dtype):
    found = long_arrays(dtype)
    for variant in range(len(native.VARIANTS)):
        assert_all_right(by_c(found, variant), found, FLOAT32_SUMS)


@pytest.mark.parametrize("dtype", C_DTYPES)
def test_the_c_kernel_is_right(dtype):
    found = arrays(dtype)
    assert_all_right(by_c(found), found)


@pytest.mark.parametrize("kernel", [by_numpy, by_torch])
@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_the_operation_kernels_are_right(dtype, kernel, small_pieces):
    """Also across the pieces that bound their scratch memory."""
    found = arrays(dtype)
    assert_all_right(kernel(found), found)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_the_c_kernel_decodes_every_value(dtype):
    """Each bit pattern as a tensor by itself, in the vector code and in the code for the ends."""
    dtype = numpy_dtype(dtype)
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = patterns.astype(np.float64)
    repeated = np.repeat(patterns, 32)
    address, code = repeated.ctypes.data, native.FORMATS[dtype.name]
    for count in (1, 32):
        items = [(address + i * 32 * dtype.itemsize, count, code) for i in range(len(patterns))]
        for variant in range(len(native.VARIANTS)):
            rows = native.measure_items(items, 1, variant)
            np.testing.assert_array_equal(rows["max"], np.where(np.isfinite(values), values, np.nan))
            np.testing.assert_array_equal(rows["infs"], np.isinf(values) * count)
            np.testing.assert_array_equal(rows["zeros"], (values == 0) * count)


@pytest.mark.parametrize("kernel", [by_c, by_numpy, by_torch])
def test_float64_extremes_neither_overflow_nor_vanish(kernel, small_pieces):
    rng = np.random.default_rng(0)
    found = [rng.normal(size=2500) * scale for scale in (1e300, 1e160, 1e-160, 1e-300)]
    found += [np.array([1.7e308, 1.7e308, -1.0]), np.array([5e-324, 5e-324]), np.array([1e-200, 1e200])]
    assert_all_right(kernel(found), found)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
def test_strided_arrays_are_read_in_logical_order(dtype, small_pieces):
    rng = np.random.default_rng(3)
    found = []
    for _ in range(25):
        shape = rng.integers(1, 14, rng.integers(1, 5))
        array = random_bits(rng, numpy_dtype(dtype), shape.prod()).reshape(shape)
        array = array[tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape)]
        found.append(array.transpose(rng.permutation(len(shape))))
    found.append(
        np.broadcast_to(random_bits(rng, numpy_dtype(dtype), 7), (2, 3000, 7)).transpose(0, 2, 1)[:1, :3]
    )
    assert_all_right(by_c(found), found)
    assert_all_right(by_numpy(found), found)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_large_tensors_agree_across_kernels_and_threads(dtype):
    """Many tasks to a tensor, with sums that wrap: any number of threads gives the same bytes."""
    rng = np.random.default_rng(4)
    values = rng.normal(1, 1, 4099).astype(numpy_dtype(dtype))
    array = np.tile(values, (17 << 20) // values.nbytes)
    array[[280_000, -5]] = np.nan, np.inf
    rounding = FLOAT32_SUMS if dtype in VECTOR_DTYPES else 1e-9
    found = [array, array[: 300 * 2001].reshape(300, 2001).T, array[:300_000]]
    rows = by_c(found)
    assert by_c(found, threads=4).tobytes() == rows.tobytes()
    assert_right(rows[2], found[2], rounding)
    for row, other in [*zip(rows, by_numpy(found), strict=True), (rows[2], by_torch(found[2:])[0])]:
        assert row["fingerprint"].tolist() == other["fingerprint"].tolist()
        assert row.item()[:8] == pytest.approx(other.item()[:8], rel=rounding, abs=0)


def test_the_c_kernel_ignores_and_keeps_the_jobs_float_mode():
    """A job that flushes subnormals still gets them counted, and still flushes them afterwards."""
    subnormals = np.arange(1, 101, dtype=np.uint32).view(np.float32)
    assert torch.set_flush_denormal(True)
    try:
        row = by_c([subnormals])[0]
        still_flushing = not (subnormals * np.float32(1.5)).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_right(row, subnormals)


@pytest.mark.parametrize(
    "item", [(0, 4, 0), (8, 4, 99), (8, -1, 0), (8, 4), [8, 4, 0], (8, 4, 0, (2, 2), (8,))]
)
def test_the_c_kernel_refuses_a_malformed_item(item):
    with pytest.raises((TypeError, ValueError, OverflowError)):
        native.measure_items([item], 1)
