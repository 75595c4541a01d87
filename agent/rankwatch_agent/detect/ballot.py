"""The reports of one replica group at one moment."""

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from rankwatch.schema.tensors import ReplicaReport, TensorInfo
from rankwatch_agent.detect.vote import Disagreement, outvoted, vote


class Variant(NamedTuple):
    report: ReplicaReport
    ranks: set[int]


class Ballot:
    def __init__(self) -> None:
        self.voters: set[int] = set()
        # Layout -> fingerprints -> who holds them. A rank with many tensors reports several layouts.
        self._variants: dict[bytes, dict[bytes, Variant]] = {}

    def add(self, report: ReplicaReport) -> None:
        self.voters.update(report.ranks)
        alike = self._variants.setdefault(report.layout, {})
        alike.setdefault(report.packed_fingerprints, Variant(report, set())).ranks.update(report.ranks)

    def layouts(self) -> list[list[Variant]]:
        """The versions of each, the most common first."""
        return [sorted(alike.values(), key=lambda one: -len(one.ranks)) for alike in self._variants.values()]

    def most_versions(self) -> int:
        return max(map(len, self._variants.values()))

    def is_unanimous(self) -> bool:
        everyone = len(self.voters)
        return all(len(one.ranks) == everyone for alike in self._variants.values() for one in alike.values())

    def dissenters(self, known: Set[int] = frozenset()) -> set[int] | None:
        """The suspects, without a look at any tensor. None where the ranks list different tensors.

        A tie with ranks that are `known` to differ says nothing against the others, if those agree.
        """
        suspects: set[int] = set()
        for versions in self.layouts():
            if sum(len(one.ranks) for one in versions) != len(self.voters):
                return None
            found, has_majority = outvoted([one.ranks for one in versions])
            is_explained = not has_majority and sum(not one.ranks <= known for one in versions) <= 1
            suspects |= found & known if is_explained else found
        return suspects

    def disagreements(self) -> dict[TensorInfo, Disagreement]:
        return {} if self.is_unanimous() else vote(self._contested())

    def _contested(self) -> Iterator[tuple[TensorInfo, bytes, set[int]]]:
        for versions in self.layouts():
            if all(one.ranks == self.voters for one in versions):
                continue
            is_whole = sum(len(one.ranks) for one in versions) == len(self.voters)
            rows = differing_rows(versions) if is_whole else np.arange(len(versions[0].report.tensors))
            yield from copies(versions, rows)


def differing_rows(versions: list[Variant]) -> np.ndarray:
    usual = versions[0].report.fingerprints
    differs = np.zeros(len(usual), bool)
    for other in versions[1:]:
        differs |= (other.report.fingerprints != usual).any(axis=1)
    return np.flatnonzero(differs)


def copies(versions: list[Variant], rows: np.ndarray) -> Iterator[tuple[TensorInfo, bytes, set[int]]]:
    for report, ranks in versions:
        for row in rows.tolist():
            yield report.tensors[row], report.packed_fingerprints[32 * row : 32 * row + 32], ranks
