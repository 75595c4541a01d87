"""What a reader learns from a file's headers."""

from dataclasses import dataclass, field

from rankwatch.checkpoint.report import Fault, Problem
from rankwatch.checkpoint.tensors import Extent, Tensor

Scalar = str | bool | int | float | None

# A file of no format that we read.
OPAQUE = "files"


@dataclass
class FileContents:
    format: str = OPAQUE
    extents: list[Extent] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Plain values near the top of a saved state, such as "args.tensor_model_parallel_size".
    scalars: dict[str, Scalar] = field(default_factory=dict)
    keys: frozenset[str] = frozenset()
    # In a shard: the offset and size of each value that is no tensor, by its name.
    pickles: dict[str, tuple[int, int]] = field(default_factory=dict)
    # It may hold weights that `tensors` does not list.
    has_unlisted: bool = False
    # The format's own checksums cover all its records.
    checksummed: bool = False
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def positive(value: object) -> int | None:
    """A saved size or count, if the value is one."""
    return value if type(value) is int and value > 0 else None
