"""Devices of one process that must hold the same weights and do not, as under JAX or a mirrored strategy."""

from collections.abc import Iterator

import numpy as np

from rankwatch.schema.copies import split_copy_name
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import WEIGHT_BEFORE, WEIGHT_FINAL, TensorInfo, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.vote import Disagreement, vote
from rankwatch_agent.detect.wording import and_more_tensors


class CopyDivergence(Detector):
    wants = (TensorTable,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._last_agreed: dict[int | None, int] = {}
        # Ranks whose divergence is still going on: it is reported once.
        self._reported: set[int | None] = set()

    def observe(self, source: Source, table: TensorTable) -> Iterator[Finding]:
        rank = source.rank
        if table.scope not in (WEIGHT_BEFORE, WEIGHT_FINAL):
            return
        first_rows = self.job.layout(rank, table).derive(_first_copies)
        if first_rows is None:
            return
        fingerprints = table.stats["fingerprint"]
        if np.array_equal(fingerprints, fingerprints[first_rows]):
            self._last_agreed[rank] = table.step
            self._reported.discard(rank)
        elif rank not in self._reported and (differing := vote(self._copies(rank, table))):
            self._reported.add(rank)
            yield self._finding(rank, table.step, differing)

    def _copies(self, rank: int | None, table: TensorTable) -> Iterator[tuple[str, bytes, list[int]]]:
        for tensor_id, fingerprint in zip(table.ids.tolist(), table.stats["fingerprint"], strict=True):
            if tensor := self.job.tensor(rank, tensor_id):
                name, copy = split_copy_name(tensor.name)
                yield name, fingerprint.tobytes(), [copy]

    def _finding(self, rank: int | None, step: int, differing: dict[str, Disagreement]) -> Finding:
        name, first = next(iter(differing.items()))
        suspects, count = sorted(first.suspects), len(differing)
        copies = ", ".join(map(str, suspects))
        which = f"copy {copies} against the rest" if first.has_majority else "no majority"
        what = (
            f"{and_more_tensors(name, count)} differ{'' if count > 1 else 's'} between this rank's devices "
            f"({which}). Look for gradients that are not summed over the devices, or else test their memory."
        )
        evidence = {
            "rule": "copies",
            "last_agreed_step": self._last_agreed.get(rank),
            "copies": suspects,
            "majority": first.has_majority,
            "tensors": list(differing)[:20],
            "tensor_count": count,
        }
        return self.finding("replica_divergence", "critical", [rank], step, what, evidence, name)


def _first_copies(tensors: list[TensorInfo]) -> np.ndarray | None:
    """For each row, that of the tensor's first copy. None without copies."""
    split = [split_copy_name(tensor.name) for tensor in tensors]
    first: dict[str, int] = {}
    rows = [first.setdefault(name, row) if name else row for row, (name, _) in enumerate(split)]
    return np.array(rows) if any(copy for _, copy in split) else None
