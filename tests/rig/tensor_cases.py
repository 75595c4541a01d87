"""Seeded tensors, and a reference that shares no code with the kernels. Every kernel is held to both."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

VECTOR_DTYPES = ["float32", "bfloat16", "float16"]
C_DTYPES = [
    *VECTOR_DTYPES,
    *["float64", "float8_e4m3fn", "float8_e5m2", "bool"],
    *["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
]
ALL_DTYPES = [*C_DTYPES, "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "complex64", "complex128"]

# Around the widths of vectors and of blocks of 64 vectors.
SIZES = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 255, 257, 511, 1023, 1024, 1025, 2047, 2048, 2081, 4200]


# Long runs are summed in float32 within a block, and in float64 across blocks.
FLOAT32_SUMS, FLOAT64_SUMS = 1e-6, 1e-12


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_bits(rng, dtype, size):
    if dtype == np.bool_:
        return rng.random(size) < 0.5
    return rng.integers(0, 256, size * dtype.itemsize, np.uint8).view(dtype)


def random_values(rng, dtype, size):
    """Like weights at some scale, now and then with zeros of both signs, NaN and infinities among them."""
    values = rng.normal(rng.choice([0, 3]), 1, size) * 10.0 ** rng.choice([0, 0, -3, -6, -20, -42, 2, 25])
    for special in rng.choice([0.0, -0.0, np.nan, np.inf, -np.inf], rng.integers(0, 4)):
        values[rng.random(size) < rng.choice([0.001, 0.3])] = special
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def arrays(name, seed=0):
    """Flat arrays of one dtype. They start at odd addresses too."""
    rng, dtype = np.random.default_rng(seed), numpy_dtype(name)
    found = [random_bits(rng, dtype, size + 1)[1:] for size in SIZES[:: 1 if name in VECTOR_DTYPES else 4]]
    found.append(np.zeros(100, dtype))
    if name != "bool":
        # The largest words, which are the first to overflow a narrow running sum. As floats they are NaN.
        found.append(np.full(4200 * dtype.itemsize, 255, np.uint8).view(dtype))
    if "float" in name:
        found += [random_values(rng, dtype, size) for size in SIZES[:: 1 if name in VECTOR_DTYPES else 4]]
    return found


def long_arrays(name, size=20_011):
    """Long enough for float32 sums, with each thing that must make a kernel give them up."""
    rng, dtype = np.random.default_rng(5), numpy_dtype(name)
    healthy = rng.normal(0.01, 0.02, size)
    found = [healthy, np.full(size, 0.1), np.zeros(size), healthy * 1e-30, healthy * 1e-39, healthy * 1e30]
    for special in (np.nan, -np.inf, 3e38, -0.0):
        found.append(healthy.copy())
        found[-1][rng.integers(size // 2, size, 3)] = special
    found.append(np.concatenate([np.zeros(size // 2), healthy[: size // 2] * 1e-25]))
    found.append(np.concatenate([healthy[: size // 2] * 1e-25, healthy[: size // 2]]))
    with np.errstate(all="ignore"):
        found = [values.astype(dtype) for values in found]
    # Large words, which overflow a narrow running sum first, and are finite in each dtype.
    return [*found, np.full(size, -65504, dtype), found[0][1:]]


def as_tensor(array):
    """A tensor on the memory of a contiguous array."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)


def reference_fingerprint(array):
    words = np.frombuffer(array.tobytes(), f"u{min(array.itemsize, 4)}").tolist()
    s0 = s1 = s2 = x = 0
    for i, word in enumerate(words):
        s0, s1, s2, x = s0 + word, s1 + i * word, s2 + i * i * word, x ^ word
    return [s0 % 2**64, s1 % 2**64, s2 % 2**64, x]


def assert_all_right(rows, found, rounding=FLOAT64_SUMS):
    for row, array in zip(rows, found, strict=True):
        assert_right(row, array, rounding)


def assert_right(row, array, rounding=FLOAT64_SUMS):
    """Counts, extremes and fingerprint exactly; mean and norm to the rounding of their sums."""
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            wide = array.astype(np.complex128).ravel()
            values = np.where(np.isnan(wide), np.nan, np.abs(wide))
        else:
            values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)].tolist()
    counts = [array.size, np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum()]
    assert [row["count"], row["nans"], row["infs"], row["zeros"]] == counts
    assert row["fingerprint"].tolist() == reference_fingerprint(array)
    assert row["norm"] == pytest.approx(math.hypot(*finite), rel=rounding, abs=1e-323)
    if not finite:
        assert np.isnan([row["min"], row["max"], row["mean"]]).all()
        return
    low, high = min(finite), max(finite)
    # Libraries round a complex magnitude differently.
    tolerance = 1e-15 if array.dtype.kind == "c" else 0
    assert [row["min"], row["max"]] == pytest.approx([low, high], rel=tolerance, abs=0)
    total = sum(map(Fraction, finite)) if max(-low, high) > 1e300 else math.fsum(finite)
    assert abs(row["mean"] - float(total / len(finite))) <= rounding / 10 * max(-low, high) + 1e-323
    assert row["min"] <= row["mean"] <= row["max"]
