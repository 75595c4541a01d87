import ml_dtypes
import numpy as np
import pytest

from rankwatch.tensors.known_answer import KnownProduct, WrongElement


def exact(problem):
    return problem.left.astype(np.float32) @ problem.right.astype(np.float32)


@pytest.mark.parametrize("size", [1, 64, 1024])
def test_the_answer_is_exact_in_bf16(size):
    """The true product passes after rounding to the narrowest dtype."""
    problem = KnownProduct(size, seed=size)
    assert problem.first_wrong(exact(problem).astype(ml_dtypes.bfloat16).astype(np.float32)) is None


@pytest.mark.parametrize("bit", range(32))
def test_any_flipped_bit_is_located(bit):
    """One flipped bit of one element gives that element and its right value."""
    problem = KnownProduct(48, seed=bit)
    product = exact(problem)
    row, column = np.argwhere(product)[bit * 7]
    expected = int(product[row, column])
    product.view(np.uint32)[row, column] ^= np.uint32(1 << bit)
    assert problem.first_wrong(product) == WrongElement(row, column, float(product[row, column]), expected)


def test_errors_that_cancel_in_a_row_sum_and_nans_are_caught():
    problem = KnownProduct(48, seed=0)
    product = exact(problem)
    product[3, 5] += 1
    product[3, 9] -= 1
    assert (problem.first_wrong(product).row, problem.first_wrong(product).column) == (3, 5)
    product[1, 2] = np.nan
    assert str(problem.first_wrong(product)).startswith("element [1, 2] is nan")
