"""The vote on reduced gradients. Many jobs let them differ, so only a tensor that has agreed can accuse."""

from typing import Any, NamedTuple

import numpy as np

from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors.fingerprint import Change
from rankwatch_agent.detect.ballot import Ballot, Variant, copies, differing_rows
from rankwatch_agent.detect.layouts import PerTensor, Slots
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.vote import Disagreement, vote

# A tensor whose gradients have differed in the job's own way must agree this often before it counts again.
_PROBATION = 20
# Faults strike one tensor. More than this at once is the job's doing.
_MOST_TENSORS = 2
_STANDS_OUT = 10.0
# The relative error that scaling leaves in a norm of bfloat16.
_SCALING_ERROR = 0.01


class Fault(NamedTuple):
    step: int
    tensor: TensorInfo
    found: Disagreement
    change: Change | None
    voters: int

    def in_words(self) -> tuple[str, dict[str, Any]]:
        """What differs, and the evidence for it."""
        name, change = f"the reduced gradient of {self.tensor.name}", self.change
        if not change:
            return name, {}
        if len(change.bits) > 1:
            return f"{name}[{change.element}]", {"element": change.element, "bits": list(change.bits)}
        (bit,) = change.bits
        return f"{name}[{change.element}], bit {bit},", {"element": change.element, "bit": bit}


class GradientVote:
    """For one replica group."""

    def __init__(self) -> None:
        # Clipping spread a fault over all of a rank's gradients. It counts once the weights differ too.
        self.unconfirmed: Fault | None = None
        self._slots = Slots()
        self._slots_of: Recent[bytes, np.ndarray] = Recent(16)
        self._history = PerTensor(self._slots, agreed=np.int64)
        self._has_agreed = False

    def count(self, step: int, ballot: Ballot) -> list[Fault]:
        faults: list[Fault] = []
        has_agreed = self._has_agreed
        for versions in ballot.layouts():
            # A rank that applies the same tensors twice in a step holds two versions, and both are right.
            voters = len(set[int]().union(*(one.ranks for one in versions)))
            if voters < 2 or sum(len(one.ranks) for one in versions) != voters:
                continue
            report = versions[0].report
            if report.layout not in self._slots_of:
                self._slots_of[report.layout] = self._slots.of(tensor.name for tensor in report.tensors)
            slots, agreed = self._slots_of[report.layout], self._history["agreed"]
            rows = differing_rows(versions)
            self._has_agreed |= len(rows) < len(slots)
            trusted = rows[agreed[slots[rows]] >= 0]
            found = (
                self._faults(step, versions, trusted, agreed[slots], voters)
                if has_agreed and len(trusted)
                else {}
            )
            faults += found.values()
            # Zeros agree whether or not they were reduced.
            agreed[slots] += report.norms > 0
            agreed[slots[[row for row in rows.tolist() if row not in found] if found else rows]] = -_PROBATION
        return faults

    def _faults(
        self, step: int, versions: list[Variant], rows: np.ndarray, agreed: np.ndarray, voters: int
    ) -> dict[int, Fault]:
        def fault(row: int) -> Fault:
            ((tensor, found),) = vote(copies(versions, np.array([row]))).items()
            return Fault(step, tensor, found, found.locate(tensor), voters)

        def is_one_element(row: int, one: Fault) -> bool:
            # Clipping turns one bit into several. In a scalar, any difference at all is one element.
            may_be_blurred = agreed[row] > 0 and np.prod(one.tensor.shape) > 1
            return bool(one.change and (len(one.change.bits) == 1 or may_be_blurred))

        if len(rows) <= _MOST_TENSORS:
            faults = {row: fault(row) for row in rows.tolist()}
            return faults if all(is_one_element(*each) for each in faults.items()) else {}
        if len(versions) == 2 and (row := _odd_one_out(versions, rows)) is not None and agreed[row] > 0:
            self.unconfirmed = fault(row)
        return {}


def _odd_one_out(versions: list[Variant], rows: np.ndarray) -> int | None:
    """The one tensor whose norm did not scale by the same factor as all the others'."""
    usual, odd = (one.report.norms[rows] for one in versions)
    usable = (usual > 0) & (odd > 0)
    if usable.sum() <= _MOST_TENSORS:
        return None
    factors = np.log(odd[usable]) - np.log(usual[usable])
    deviations = np.abs(factors - np.median(factors))
    second, first = np.argsort(deviations)[-2:]
    stands_out = deviations[second] < _SCALING_ERROR and deviations[first] > _STANDS_OUT * deviations[second]
    return int(rows[usable][first]) if stands_out else None
