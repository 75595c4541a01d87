"""A matrix product with random inputs and an answer that is exact on all hardware.

The inputs are -1, 0 and 1, thinned so that every partial sum stays far below 256. Such sums are exact in
bf16, fp16, TF32 and fp32, in any order of addition, so any difference at all is a fault.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The standard deviation of an element of the product. The limit of bf16, 256, is 16 of these away.
_SPREAD = 16


@dataclass(frozen=True)
class WrongElement:
    row: int
    column: int
    got: float
    expected: int

    def __str__(self) -> str:
        return f"element [{self.row}, {self.column}] is {self.got!r} and should be {self.expected}"


class KnownProduct:
    """Multiply `left` by `right`, square int8 matrices, in any dtype and on any device."""

    def __init__(self, size: int, seed: int | None = None) -> None:
        """Without a seed the inputs come from OS entropy. No global random stream is touched."""
        random = np.random.default_rng(seed)
        shape = (2, size, size)
        signs = random.integers(0, 2, shape, dtype=np.int8) * np.int8(2) - np.int8(1)
        self.left, self.right = signs * (random.random(shape, dtype=np.float32) < _SPREAD / size**0.5)
        # Freivalds' check, in integers: it costs size² and shares no arithmetic unit with the product.
        self._weights = random.integers(1, 2**30, size)
        self._weighted_rows = self.left @ (self.right @ self._weights)

    def first_wrong(self, product: NDArray[np.floating]) -> WrongElement | None:
        with np.errstate(invalid="ignore"):
            whole = product.astype(np.int16)
        wrong_rows = (whole != product).any(axis=1) | (whole @ self._weights != self._weighted_rows)
        if not wrong_rows.any():
            return None
        row = int(wrong_rows.argmax())
        expected = self.left[row].astype(np.int64) @ self.right
        column = int((product[row] != expected).argmax())
        return WrongElement(row, column, float(product[row, column]), int(expected[column]))
