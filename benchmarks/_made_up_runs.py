"""Run folders too long or too wide to train here, for the report's benchmark and tests."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rankwatch.schema.agent import PackedSteps
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import STEPS_SEEN, Axis, Coverage, RankExit, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import (
    GRADIENT,
    STATE_BEFORE,
    STATS,
    WEIGHT_BEFORE,
    TensorInfo,
    TensorNames,
    TensorTable,
)
from rankwatch_agent.store.packed_steps import pack_steps
from rankwatch_agent.store.synthetic import write_run

SPIKE = 900.0
STEP_NS = 100_000_000
_START_NS = 1_700_000_000 * 10**9
_STEPS_PER_PACK = 250
_PHASES = [("data", 0, 5), ("forward", 5, 35), ("backward", 35, 90), ("optimizer", 90, 99)]


def made_up_run(folder: Path, ranks: int, steps: int, tensors: int, interval: int, spike_step: int) -> Path:
    """On the last rank, the loss and the last tensor's gradient are SPIKE at `spike_step`, a checked step."""
    message = f"rank {ranks - 1}, step {spike_step}, one gradient is far above its peers'. Look at its batch."
    finding = Finding(
        kind="gradient_outlier", severity="warning", message=message, step=steps - 1, ranks=[ranks - 1]
    )
    records = (
        (Source(folder.name, 0, rank, "node"), record)
        for rank in range(ranks)
        for record in _records(rank, ranks, steps, tensors, interval, spike_step if rank == ranks - 1 else -1)
    )
    return write_run(folder, records, [finding])


def made_up_week(folder: Path, ranks: int, steps: int) -> Path:
    """Steps only, packed as the agent packs those older than an hour."""
    noise = np.random.default_rng(0).uniform(0.9, 1.1, _STEPS_PER_PACK).tolist()
    seconds = {name: (end - start) * STEP_NS / 100e9 for name, start, end in _PHASES}

    def packs() -> Iterator[PackedSteps]:
        for first in range(0, steps, _STEPS_PER_PACK):
            records = []
            for step, value in zip(range(first, steps), noise, strict=False):
                start_ns = _START_NS + step * STEP_NS
                figures = {"loss": value, "gradient_norm": value, "learning_rate": 1e-3, "tokens": 4096}
                records.append(StepRecord(step, start_ns, start_ns + STEP_NS, seconds=seconds, **figures))
            yield pack_steps(records, ())

    sources = [Source(folder.name, 0, rank, "node") for rank in range(ranks)]
    infos = [RankInfo(str(rank), "node", 100 + rank, _START_NS, world_size=ranks) for rank in range(ranks)]
    write_run(folder, zip(sources, infos, strict=True))
    return write_run(folder, ((source, pack) for pack in packs() for source in sources))


def _records(
    rank: int, ranks: int, steps: int, tensors: int, interval: int, spike_step: int
) -> Iterator[Record]:
    random = np.random.default_rng(rank)
    host, mesh = f"node-{rank // 8:03}", {"data": Axis(rank, ranks)}
    yield RankInfo(
        str(rank), host, 100 + rank, _START_NS, world_size=ranks, mesh=mesh, device=f"cuda:{rank % 8}"
    )
    yield TensorNames(
        first=0, tensors=[TensorInfo(f"layers.{at}.weight", "float32", (8,)) for at in range(tensors)]
    )
    ids = np.arange(tensors, dtype="<u4").tobytes()
    phases = [(name, start * STEP_NS // 100, end * STEP_NS // 100) for name, start, end in _PHASES]
    for step, noise in enumerate(random.uniform(0.9, 1.1, steps).tolist()):
        start_ns = _START_NS + step * STEP_NS
        for scope in (WEIGHT_BEFORE, GRADIENT, STATE_BEFORE) if step % interval == 0 else ():
            stats = np.zeros(tensors, STATS)
            stats["norm"] = stats["max"] = random.uniform(0.9, 1.1, tensors)
            stats["min"] = stats["mean"] = -stats["norm"]
            if (scope, step) == (GRADIENT, spike_step):
                stats["norm"][-1], stats["min"][-1], stats["mean"][-1] = SPIKE, -SPIKE, -SPIKE
            yield TensorTable(step, scope, start_ns, ids, stats.tobytes())
        loss = SPIKE if step == spike_step else noise * (2 + 8 / (1 + step / 500))
        yield StepRecord(step, start_ns, start_ns + STEP_NS, phases, loss=loss, gradient_norm=noise)
    yield Coverage(checked={STEPS_SEEN: steps, "weights": -(-steps // interval)})
    yield RankExit(time_ns=_START_NS + steps * STEP_NS, steps=steps)
