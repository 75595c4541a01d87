"""The samples behind a finding, as evidence and in words."""

import math
from collections.abc import Mapping
from statistics import median_low
from typing import Any, NamedTuple

from rankwatch.schema.causes import MicroBatch
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.job import in_order
from rankwatch_agent.detect.wording import abridged

_MOST_RANKS, _MOST_MICRO_BATCHES = 8, 64
_MOST_SPELT_OUT = 16
# A micro-batch accounts for its step when its loss is this many times the others'.
_STANDS_OUT = 1.5


class Samples(NamedTuple):
    evidence: dict[str, Any]
    # Starts with a space, or is empty.
    sentence: str


def samples_of(records: Mapping[int | None, StepRecord]) -> Samples:
    """`records` are the suspects' own, for the step of the finding."""
    ranks = [rank for rank in in_order(records) if records[rank].micro_batches][:_MOST_RANKS]
    chosen = [(rank, each) for rank in ranks for each in _suspects(records[rank])][:_MOST_MICRO_BATCHES]
    if not chosen:
        return Samples({}, "")
    evidence: dict[str, Any] = {"samples": [_entry(rank, each) for rank, each in chosen]}
    if len(chosen) == 1:
        sentence = f" Micro-batch {chosen[0][1].number} {_contents(chosen[0][1])}."
    else:
        sentence = f" evidence.samples lists its {len(chosen)} micro-batches."
    if files := [file for rank in ranks if (file := records[rank].batch_file)]:
        evidence["batch_files"] = files
        sentence += f" The run folder keeps the batch in {abridged(files, 1)}."
    return Samples(evidence, sentence)


def _suspects(record: StepRecord) -> list[MicroBatch]:
    everyone = record.micro_batches or []
    if origin := record.non_finite_origin:
        return everyone[origin.micro_batch : origin.micro_batch + 1]
    losses = [(each, each.loss) for each in everyone if each.loss is not None]
    if spoilt := [each for each, loss in losses if not math.isfinite(loss)]:
        return spoilt
    usual = median_low(loss for _, loss in losses) if losses else 0.0
    return [each for each, loss in losses if loss >= _STANDS_OUT * usual > 0] or everyone


def _entry(rank: int | None, batch: MicroBatch) -> dict[str, Any]:
    indices = {"indices": batch.indices} if batch.indices else {}
    return {"rank": rank, "micro_batch": batch.number, "position": batch.position, **indices}


def _contents(batch: MicroBatch) -> str:
    if batch.indices:
        return f"held the data set's samples {abridged(list(map(str, batch.indices)), _MOST_SPELT_OUT)}"
    stream = "this pass over the loader" if batch.from_loader else "the rank's stream"
    return f"was at position {batch.position} of {stream}"
