"""The vote among copies that must be equal: who is the odd one out, and which bits differ."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors.fingerprint import Change, locate

K = TypeVar("K", bound=Hashable)


class Disagreement(NamedTuple):
    suspects: set[int]
    has_majority: bool
    # The distinct fingerprints, the most common first.
    fingerprints: list[bytes]

    def locate(self, tensor: TensorInfo) -> Change | None:
        """The element and its bits, where there are two versions that differ in one word."""
        if len(self.fingerprints) != 2:
            return None
        usual, odd = (np.frombuffer(fingerprint, "<u8") for fingerprint in self.fingerprints)
        change = locate(usual, odd, tensor.dtype, math.prod(tensor.shape))
        return change and Change(change.element + (tensor.offset or 0), change.bits)


def vote(copies: Iterable[tuple[K, bytes, Iterable[int]]]) -> dict[K, Disagreement]:
    """Takes (tensor, fingerprint, the ranks or devices that hold it). Gives the tensors that differ."""
    holders: dict[K, dict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
    for tensor, fingerprint, voters in copies:
        holders[tensor][fingerprint].update(voters)
    found = {}
    for tensor, groups in holders.items():
        if len(groups) > 1:
            fingerprints = sorted(groups, key=lambda each: -len(groups[each]))
            found[tensor] = Disagreement(*outvoted(list(groups.values())), fingerprints)
    return found


def outvoted(groups: Sequence[Collection[int]]) -> tuple[set[int], bool]:
    """The voters outside the majority, or all if no group has one; and whether one has."""
    voters, largest = set[int]().union(*groups), max(groups, key=len)
    has_majority = 2 * len(largest) > len(voters)
    return voters.difference(largest) if has_majority else voters, has_majority
