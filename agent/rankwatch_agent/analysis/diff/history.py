"""What a stored run computed, reduced to what two runs can be compared by."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwatch.schema.environment import StepInputs
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorInfo, TensorNames, TensorTable
from rankwatch_agent.store.run_folder import Run


class Scalars(NamedTuple):
    loss: float | None
    local_gradient_norm: float | None
    learning_rate: float | None


class Table(NamedTuple):
    # Id -> tensor, for the rank and attempt that the table comes from.
    names: dict[int, TensorInfo]
    ids: np.ndarray
    packed_fingerprints: bytes

    def fingerprints(self) -> list[list[int]]:
        return np.frombuffer(self.packed_fingerprints, "<u8").reshape(-1, 4).tolist()


@dataclass
class StepHistory:
    attempt: int = 0
    scalars: Scalars | None = None
    inputs: StepInputs | None = None
    # By scope and micro-batch.
    tables: dict[tuple[str, int], list[Table]] = field(default_factory=dict)


# Rank -> step -> what it computed. A step that a later attempt repeated is that attempt's.
History = dict[int, dict[int, StepHistory]]


def read_histories(run: Run) -> dict[int, History]:
    """By training, since each counts its own steps."""
    histories: dict[int, History] = defaultdict(lambda: defaultdict(dict))
    names: dict[Source, dict[int, TensorInfo]] = {}
    latest_names: dict[tuple[int, int | None], dict[int, TensorInfo]] = {}
    for source, record in run.records(TensorNames, TensorTable, StepInputs, StepRecord):
        if source not in names:
            # A tensor that an earlier training of the process named keeps its id.
            process = source.attempt, source.rank
            names[source] = latest_names[process] = dict(latest_names.get(process, {}))
        if isinstance(record, TensorNames):
            names[source].update(enumerate(record.tensors, record.first))
            continue
        assert isinstance(record, TensorTable | StepInputs | StepRecord)
        steps = histories[source.training][source.rank or 0]
        if record.step not in steps or steps[record.step].attempt < source.attempt:
            steps[record.step] = StepHistory(source.attempt)
        step = steps[record.step]
        if isinstance(record, StepRecord):
            step.scalars = Scalars(record.loss, record.local_gradient_norm, record.learning_rate)
        elif isinstance(record, StepInputs):
            step.inputs = record
        else:
            table = Table(names[source], record.ids, record.stats["fingerprint"].tobytes())
            step.tables.setdefault((record.scope, record.micro_batch or 0), []).append(table)
    return dict(histories)


def first_step(history: History) -> int:
    """Of the latest attempt, whose settings are the ones compared."""
    steps = [
        (-step.attempt, number)
        for steps in history.values()
        for number, step in steps.items()
        if step.scalars
    ]
    return min(steps, default=(0, 0))[1]


def rates_differ(a: History, b: History) -> bool:
    """On any step that both ran."""
    pairs = (
        (a[rank][step].scalars, b[rank][step].scalars)
        for rank in a.keys() & b.keys()
        for step in a[rank].keys() & b[rank].keys()
    )
    return any(ours and theirs and ours.learning_rate != theirs.learning_rate for ours, theirs in pairs)


def fingerprints(tables: list[Table]) -> dict[str, tuple[TensorInfo, list[int]]]:
    """By name, in the tables' order."""
    return {
        table.names[tensor_id].name: (table.names[tensor_id], fingerprint)
        for table in tables
        for tensor_id, fingerprint in zip(table.ids.tolist(), table.fingerprints(), strict=True)
        if tensor_id in table.names
    }
