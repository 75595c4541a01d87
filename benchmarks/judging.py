"""What it costs a node's agent to judge five tables of each of eight ranks on every step."""

import time

import numpy as np

from benchmarks.harness import at_most, print_table
from rankwatch.schema.records import Axis, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import (
    GRADIENT,
    STATE_AFTER,
    STATE_BEFORE,
    STATS,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    Replicas,
    TensorInfo,
    TensorNames,
    TensorTable,
)
from rankwatch.settings.load import load_settings
from rankwatch_agent.detect.engine import Engine

RANKS = 8
STEPS = 30
MOST_ROWS = 8192


def introduction(rank: int, parameters: int) -> list[Record]:
    mesh = {"data": Axis(rank, RANKS)}
    names = [f"layers.{at}.weight" for at in range(parameters)]
    tensors = [TensorInfo(name, "float32", (4096,), Replicas("data", RANKS)) for name in names]
    for key, shape in (("step", ()), ("exp_avg", (4096,)), ("exp_avg_sq", (4096,))):
        tensors += [TensorInfo(f"{name}:{key}", "float32", shape) for name in names]
    return [
        RankInfo(instance_id=str(rank), host="a", pid=rank, process_start_ns=0, world_size=RANKS, mesh=mesh),
        TensorNames(first=0, tensors=tensors),
    ]


def step_records(step: int, parameters: int) -> list[Record]:
    """New bytes on each call, as decoding gives them."""
    records: list[Record] = []
    for scope in (WEIGHT_BEFORE, STATE_BEFORE, GRADIENT, WEIGHT_AFTER, STATE_AFTER):
        is_state = scope in (STATE_BEFORE, STATE_AFTER)
        ids = np.arange(parameters * is_state, parameters * (4 if is_state else 1), dtype="<u4")
        updates = step + (scope in (WEIGHT_AFTER, STATE_AFTER))
        stats = np.zeros(len(ids), STATS)
        stats["count"], stats["norm"], stats["max"], stats["fingerprint"] = 4096, 1, updates, updates
        stats["min"][: 2 * parameters] = -1
        for at in range(0, len(ids), MOST_ROWS):
            packed_ids, packed = ids[at : at + MOST_ROWS].tobytes(), stats[at : at + MOST_ROWS].tobytes()
            records.append(
                TensorTable(step=step, scope=scope, time_ns=0, packed_ids=packed_ids, packed_stats=packed)
            )
    return [*records, StepRecord(step=step, start_ns=0, end_ns=0, loss=1.0, learning_rate=0.1, checked=True)]


def measure(parameters: int, step_ms: float) -> list[str]:
    engine = Engine(load_settings({"RANKWATCH_STRICT": "1"}))
    spent_s = [0.0] * STEPS
    for step in range(STEPS):
        for rank in range(RANKS):
            records = ([] if step else introduction(rank, parameters)) + step_records(step, parameters)
            began_s = time.process_time()
            for record in records:
                engine.observe(Source("benchmark", 0, rank, "a"), record, step / 10)
            engine.tick(step / 10)
            spent_s[step] += time.process_time() - began_s
    if engine.findings or engine.settled_step != STEPS - 1:
        raise RuntimeError(f"the engine found {engine.findings} up to step {engine.settled_step}")
    usual_ms = float(np.median(spent_s[1:])) * 1000
    return [f"{parameters:,}", f"{spent_s[0] * 1000:.0f}", f"{usual_ms:.1f}", at_most(usual_ms, step_ms)]


def main() -> None:
    print_table(
        f"CPU time of the detectors; {RANKS} replicas under Adam, every step checked",
        ["Parameters", "First step ms", "Each later step ms", "Target ms"],
        [measure(300, 100), measure(20_000, 1000)],
    )


if __name__ == "__main__":
    main()
