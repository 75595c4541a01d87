"""Devices of one process that must hold the same weights and do not, as under JAX or a mirrored strategy."""

from collections.abc import Iterator

from rankwatch.schema.copies import split_copy_name
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import WEIGHT_BEFORE, WEIGHT_FINAL, TensorNames, TensorTable
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.vote import Disagreement, vote
from rankwatch_agent.detect.wording import and_more_tensors


class CopyDivergence(Detector):
    wants = (TensorNames, TensorTable)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks_with_copies: set[int | None] = set()
        # Ranks whose divergence is still going on: it is reported once.
        self._reported: set[int | None] = set()

    def observe(self, source: Source, record: TensorNames | TensorTable) -> Iterator[Finding]:
        rank = source.rank
        if isinstance(record, TensorNames):
            if any(split_copy_name(tensor.name)[1] for tensor in record.tensors):
                self._ranks_with_copies.add(rank)
        elif rank in self._ranks_with_copies and record.scope in (WEIGHT_BEFORE, WEIGHT_FINAL):
            differing = vote(self._copies(rank, record))
            if not differing:
                self._reported.discard(rank)
            elif rank not in self._reported:
                self._reported.add(rank)
                yield self._finding(rank, record.step, differing)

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
            "copies": suspects,
            "majority": first.has_majority,
            "tensors": list(differing)[:20],
            "tensor_count": count,
        }
        return self.finding("replica_divergence", "critical", [rank], step, what, evidence, name)
