"""Two fingerprints locate one changed word, and never take two for one."""

import numpy as np
import pytest

from rankwatch.tensors import measure
from rankwatch.tensors.fingerprint import Change, locate
from rig.tensor_cases import numpy_dtype, random_bits

DTYPES = ["float32", "bfloat16", "float64", "float8_e4m3fn", "complex64"]


def compare(array, flips):
    """The fingerprints before and after some flips, each (element, bit)."""
    changed = array.copy()
    for element, bit in flips:
        changed.view(np.uint8)[element * array.itemsize + bit // 8] ^= 1 << bit % 8
    return measure([array, changed]).stats()["fingerprint"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_single_flip_is_located(dtype):
    rng = np.random.default_rng(0)
    array = random_bits(rng, numpy_dtype(dtype), 3001)
    for bit in range(8 * array.itemsize):
        for element in (0, 3000, *rng.integers(0, 3001, 2).tolist()):
            assert locate(*compare(array, [(element, bit)]), dtype, array.size) == Change(element, (bit,))


def test_several_flips_in_one_word_are_all_named():
    array = random_bits(np.random.default_rng(1), numpy_dtype("float32"), 100)
    assert locate(*compare(array, [(41, 0), (41, 9), (41, 31)]), "float32", 100) == Change(41, (0, 9, 31))


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("elements", [2, 3])
def test_flips_in_three_elements_show_and_those_in_two_are_not_taken_for_one(dtype, elements):
    """Few elements and few bits, so that changes often cancel in some of the sums."""
    rng = np.random.default_rng(2)
    for _ in range(300):
        array = random_bits(rng, numpy_dtype(dtype), 9)
        flips = [(element, rng.integers(0, 2)) for element in rng.choice(9, elements, replace=False)]
        before, after = compare(array, flips)
        assert before.tolist() != after.tolist()
        assert elements == 3 or locate(before, after, dtype, 9) is None


def test_swapped_elements_show():
    before, after = measure([np.float32([1, 2, 3]), np.float32([3, 2, 1])]).stats()["fingerprint"]
    assert before.tolist() != after.tolist()
    assert locate(before, after, "float32", 3) is None


def test_equal_fingerprints_locate_nothing():
    assert locate([5, 6, 7, 8], [5, 6, 7, 8], "float32", 10) is None


@pytest.mark.parametrize("bit", [0, 17, 31])
def test_a_flip_is_located_in_a_tensor_whose_sums_wrap(bit):
    element, before = 2**32 - 5, [2**64 - 1, 2**63, 12345, 0]
    after = [(before[power] + element**power * 2**bit) % 2**64 for power in range(3)] + [2**bit]
    assert locate(before, after, "float32", 2**32) == Change(element, (bit,))
    assert locate(before, after, "float32", element) is None
