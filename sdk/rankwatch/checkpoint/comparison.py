"""Compares two checkpoints tensor by tensor, a block at a time."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from rankwatch.checkpoint.distance import Distance
from rankwatch.checkpoint.examination import Examination, Options
from rankwatch.checkpoint.layouts import megatron
from rankwatch.checkpoint.layouts.megatron_merge import EMBEDDING, OUTPUT_LAYER, current_name
from rankwatch.checkpoint.other_values import Leaf, Value
from rankwatch.checkpoint.pairing import add_other_files, aligned, contents_of, files_of
from rankwatch.checkpoint.reading import TensorReader
from rankwatch.checkpoint.report import CheckpointError, Damage, PastLimit, Problem
from rankwatch.checkpoint.scan import Progress
from rankwatch.checkpoint.storage import Target
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Tensor
from rankwatch.schema.findings import strict_json


@dataclass(frozen=True)
class Difference:
    """One tensor of both checkpoints. The figures are None where the shapes differ.

    `l2` and `cosine` are over the elements that are finite on both sides. `max_abs_diff` is infinite if
    an element is not finite on one side and not the same on the other. `identical` means the same bits.
    """

    name: str
    identical: bool
    elements: int
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    l2: float | None = None
    cosine: float | None = None
    max_abs_diff: float | None = None
    differing_elements: int | None = None

    def exceeds(self, tolerance: float) -> bool:
        return self.max_abs_diff is None or self.max_abs_diff > tolerance


@dataclass(frozen=True)
class Comparison:
    """`problems` are copies of a tensor, on several ranks of one checkpoint, that differ from each other."""

    a: str
    b: str
    tolerance: float
    tensors: list[Difference]
    only_in_a: list[str]
    only_in_b: list[str]
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return not self.differs and all(tensor.identical for tensor in self.tensors)

    @property
    def differs(self) -> bool:
        """Beyond the tolerance, or in which tensors there are."""
        unmatched = self.only_in_a or self.only_in_b or self.problems
        return bool(unmatched) or any(tensor.exceeds(self.tolerance) for tensor in self.tensors)

    def to_json(self) -> dict[str, Any]:
        """As `rankwatch checkpoint compare --json` prints it."""
        return strict_json({"identical": self.identical, "differs": self.differs, **asdict(self)})


def compare_targets(first: Target, second: Target, tolerance: float, progress: Progress | None) -> Comparison:
    surveys = [_surveyed(first), _surveyed(second)]
    sides, covered = zip(*map(contents_of, surveys), strict=True)
    notes: list[str] = []
    if not any(sides):
        sides, covered = tuple(map(files_of, surveys)), tuple(set(survey.entries) for survey in surveys)
    if megatron.FORMAT in (surveys[0].format, surveys[1].format):
        sides = tuple({current_name(name): tensor for name, tensor in side.items()} for side in sides)
    left, right = aligned(list(sides), [first.path, second.path], notes)
    add_other_files(surveys, covered, (left, right), notes)
    a, b = ({name: one for name, one in side.items() if isinstance(one, Tensor)} for side in (left, right))
    # A name that is a plain value on either side.
    plain = [name for name in left | right if Value in (type(left.get(name)), type(right.get(name)))]

    with surveys[0].reader() as reader_a, surveys[1].reader() as reader_b:
        problems = [*_unequal_copies(a, reader_a, first), *_unequal_copies(b, reader_b, second)]
        _drop_tied_output(a, b, reader_a)
        _drop_tied_output(b, a, reader_b)
        pairs = {name: _without_padding(name, a[name], b[name], notes) for name in a if name in b}
        total, done, rows = sum(pair[0].count for pair in pairs.values()), 0, []
        for name, (one, other) in pairs.items():
            rows.append(_difference(name, one, reader_a, other, reader_b))
            done += one.count
            if progress:
                progress(done, total)
    rows += [
        _value_difference(name, left[name], right[name], notes)
        for name in plain
        if name in left and name in right and left[name] != right[name]
    ]
    only_a, only_b = (
        [name for name in side if name not in other and (name in tensors or isinstance(side[name], Value))]
        for side, tensors, other in ((left, a, right), (right, b, left))
    )
    return Comparison(first.path, second.path, tolerance, rows, only_a, only_b, problems, notes)


def _surveyed(target: Target) -> Survey:
    examination = Examination(target, Options())
    if not examination.survey.entries:
        raise CheckpointError(f"{target.path}: no such file, or an empty folder")
    examination.read_structure()
    if faults := [fault for fault in examination.survey.faults if not examination.spares_weights(fault)]:
        raise CheckpointError(
            f"{target.path} is {faults[0].verdict}, and cannot be compared: {faults[0].problem}"
        )
    return examination.survey


def _value_difference(name: str, one: Leaf, other: Leaf, notes: list[str]) -> Difference:
    shapes = tuple(leaf.shape if isinstance(leaf, Tensor) else () for leaf in (one, other))
    kinds = tuple(leaf.dtype if isinstance(leaf, Tensor) else leaf.kind for leaf in (one, other))
    row = Difference(name, False, 1, (shapes[0], shapes[1]), (kinds[0], kinds[1]))
    if not isinstance(one, Value) or not isinstance(other, Value):
        return row
    if one.shown != other.shown:
        notes.append(f"{name} is {one.shown} in A and {other.shown} in B")
    if one.number is None or other.number is None:
        return row
    gap = float(abs(one.number - other.number))
    return replace(row, l2=gap, max_abs_diff=gap, differing_elements=int(gap > 0))


def _unequal_copies(side: dict[str, Tensor], reader: TensorReader, target: Target) -> Iterator[Problem]:
    for name, tensor in side.items():
        for copy in tensor.copies:
            found = _difference(name, tensor, reader, copy, reader)
            if not found.identical:
                extent = "in shape" if found.max_abs_diff is None else f"by up to {found.max_abs_diff:.3g}"
                message = f"its copy in {copy.file} differs from that in {tensor.file} {extent}"
                yield Problem(target.path, name, message)


def _drop_tied_output(side: dict[str, Tensor], other: dict[str, Tensor], reader: TensorReader) -> None:
    """Without Megatron's saved arguments, only its bits show that an output layer is a copy."""
    if OUTPUT_LAYER in other or not {EMBEDDING, OUTPUT_LAYER} <= side.keys():
        return
    if _difference(OUTPUT_LAYER, side[EMBEDDING], reader, side[OUTPUT_LAYER], reader).identical:
        del side[OUTPUT_LAYER]


def _without_padding(name: str, one: Tensor, other: Tensor, notes: list[str]) -> tuple[Tensor, Tensor]:
    longer = max(one, other, key=lambda tensor: tensor.shape)
    if (
        one.shape == other.shape
        or one.shape[1:] != other.shape[1:]
        or not longer.padded
        or not min(one.shape, other.shape)
    ):
        return one, other
    rows = min(one.shape[0], other.shape[0])
    notes.append(f"{name}: the rows after the first {rows:,} are taken for vocabulary padding")
    return (one.rows(0, rows), other) if longer is one else (one, other.rows(0, rows))


def _difference(
    name: str, one: Tensor, reader: TensorReader, other: Tensor, other_reader: TensorReader
) -> Difference:
    row = Difference(name, False, one.count, (one.shape, other.shape), (one.dtype, other.dtype))
    if one.shape != other.shape:
        return row
    sums = Distance()
    try:
        with np.errstate(all="ignore"):
            for left, right in _in_step(reader.blocks(one), other_reader.blocks(other)):
                sums.add(left, right)
    except (Damage, PastLimit) as error:
        raise CheckpointError(f"{name} cannot be read: {error}") from error
    same_bits = sums.same_bits and one.dtype == other.dtype
    return replace(
        row,
        identical=same_bits,
        l2=sums.l2,
        cosine=sums.cosine(),
        max_abs_diff=sums.largest,
        differing_elements=sums.differing,
    )


def _in_step(
    lefts: Iterator[np.ndarray], rights: Iterator[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of equal length from two streams of equal total length."""
    right = np.empty(0)
    for left in lefts:
        while len(left):
            right = right if len(right) else next(rights)
            count = min(len(left), len(right))
            yield left[:count], right[:count]
            left, right = left[count:], right[count:]
