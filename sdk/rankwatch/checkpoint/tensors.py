"""A stored tensor, as strided views of byte ranges. Merging shards moves no data, only these views."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

Shape = tuple[int, ...]

MAX_AXES = 32


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        # It teaches numpy bfloat16 and the 8-bit floats, and takes most of a second to import.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


@functools.cache
def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


@dataclass(eq=False, slots=True)
class Extent:
    """A run of bytes in a file: one tensor's storage, or any other record that has a checksum."""

    file: str
    offset: int
    size_bytes: int
    # The record's name, or that of the first tensor in it.
    label: str
    crc32: int | None = None
    # Set for a tensor's storage.
    dtype: str | None = None
    # Bytes in the file, where they are a raw deflate stream.
    deflated_bytes: int | None = None

    @property
    def end(self) -> int:
        return self.offset + (self.size_bytes if self.deflated_bytes is None else self.deflated_bytes)


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of a tensor. `start` and `strides` count elements of the extent."""

    extent: Extent
    start: int
    shape: Shape
    strides: Shape
    origin: Shape

    @classmethod
    def dense(cls, extent: Extent, shape: Shape, start: int = 0) -> "Piece":
        return cls(extent, start, shape, dense_strides(shape), (0,) * len(shape))

    @property
    def span(self) -> int:
        """Elements from its first to its last in the extent."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if math.prod(self.shape) else 0

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def within(self, origin: Shape, shape: Shape) -> "Piece | None":
        """The part of it in a box, placed relative to that box."""
        start, sizes, places = self.start, [], []
        for at, size, stride, box_at, box_size in zip(
            self.origin, self.shape, self.strides, origin, shape, strict=True
        ):
            low, high = max(at, box_at), min(at + size, box_at + box_size)
            if low >= high:
                return None
            start += (low - at) * stride
            sizes.append(high - low)
            places.append(low - box_at)
        return Piece(self.extent, start, tuple(sizes), self.strides, tuple(places))


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: Shape
    pieces: Sequence[Piece]
    # The pieces tile the flattened tensor, as with ZeRO's partitions.
    flat: bool = False
    # Its last rows may be padding, of a length that depends on the parallel layout.
    padded: bool = False
    # Other ranks' tensors that should hold the same bits.
    copies: Sequence["Tensor"] = ()
    # In place of pieces, where a library has to decode it: opens it, and gives a reader of boxes.
    decoder: Callable[[], Callable[[Shape, Shape], np.ndarray]] | None = None
    # The name of the dict, list or object that holds it in the saved state. Empty at the top.
    holder: str = ""
    # It was saved as a parameter that takes gradients.
    is_parameter: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def file(self) -> str | None:
        return self.pieces[0].extent.file if self.pieces else None

    def box(self, origin: Shape, shape: Shape) -> "Tensor":
        pieces = [part for piece in self.pieces if (part := piece.within(origin, shape))]
        copies = [copy.box(origin, shape) for copy in self.copies if copy.shape == self.shape]
        return replace(self, shape=shape, pieces=pieces, copies=copies)

    def rows(self, start: int, count: int) -> "Tensor":
        return self.box(with_axis((0,) * len(self.shape), 0, start), with_axis(self.shape, 0, count))

    def row(self, index: int) -> "Tensor":
        """Without its first axis."""
        pieces = self.rows(index, 1).pieces
        inner = [
            Piece(one.extent, one.start, one.shape[1:], one.strides[1:], one.origin[1:]) for one in pieces
        ]
        return Tensor(self.dtype, self.shape[1:], inner)


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    pieces, length = [], 0
    for part in parts:
        pieces += [
            replace(one, origin=with_axis(one.origin, axis, one.origin[axis] + length)) for one in part.pieces
        ]
        length += part.shape[axis]
    return Tensor(parts[0].dtype, with_axis(parts[0].shape, axis, length), pieces)


def with_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_shape(value: object) -> Shape:
    """Raises ValueError unless it is a few sizes."""
    if not isinstance(value, tuple | list) or len(value) > MAX_AXES or not all(map(is_size, value)):
        raise ValueError("expected a list of sizes")
    return tuple(value)


def is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63
