"""Whether an agent keeps up with every step of eight ranks, and whether a week of them fits in its store.

The first part sends real requests through a whole agent. The second runs on simulated time and leaves the
detectors out, since they write nothing. `--days 1` runs a seventh of the week against a seventh of the cap.
"""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import at_most, print_table
from rankwatch.export.encoder import Encoder
from rankwatch.schema import tensors
from rankwatch.schema.checkpoints import SaveBegan, SaveEnded
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Batch, Coverage, RankInfo, Record, Source
from rankwatch.schema.steps import WORK, StepRecord
from rankwatch.schema.tensors import STATS, Replicas, TensorInfo, TensorNames, TensorTable
from rankwatch.settings.agent import STORE_MB
from rankwatch.settings.load import load_settings
from rankwatch_agent.pipeline.agent import Agent
from rankwatch_agent.pipeline.terminal import Terminal
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.tables import FindingRow

RANKS, ROWS = 8, 900
SAVE_EVERY, FINDING_EVERY = 1800, 10_000
SOURCES = [Source("run", 0, rank, "node") for rank in range(RANKS)]
# Scope -> the first of its ids, and whether it is read after the update.
SCOPES = {
    tensors.WEIGHT_BEFORE: (0, 0),
    tensors.STATE_BEFORE: (ROWS, 0),
    tensors.GRADIENT: (0, 0),
    tensors.WEIGHT_AFTER: (0, 1),
    tensors.STATE_AFTER: (ROWS, 1),
}
PHASES = ("data", "forward", "backward", "optimizer")


def introduction(rank: int) -> tuple[RankInfo, TensorNames]:
    names = [f"model.layers.{at}.mlp.weight{key}" for key in ("", ":exp_avg") for at in range(ROWS)]
    infos = [TensorInfo(name, "float32", (1024,), Replicas("data", RANKS)) for name in names]
    info = RankInfo(instance_id=str(rank), host="node", pid=10**9, process_start_ns=0, world_size=RANKS)
    return info, TensorNames(first=0, tensors=infos)


def table_columns(step: int) -> list[tuple[str, bytes, bytes, bytes]]:
    columns = []
    for scope, (first, is_after) in SCOPES.items():
        stats = np.zeros(ROWS, STATS)
        stats["count"], stats["norm"], stats["fingerprint"] = 1024, 1, step + is_after
        ids, versions = np.arange(first, first + ROWS, dtype="<u4"), np.full(ROWS, step + is_after, "<i8")
        columns.append((scope, ids.tobytes(), stats.tobytes(), versions.tobytes()))
    return columns


def step_records(step: int, columns: list[tuple[str, bytes, bytes, bytes]]) -> list[Record]:
    """Every figure is noisy in all its digits, which is the worst case for packing."""
    noise = random.random
    start_ns = step * 10**9 + int(noise() * 1e7)
    records: list[Record] = [
        TensorTable(
            step=step,
            scope=scope,
            time_ns=start_ns,
            packed_ids=ids,
            packed_stats=stats,
            packed_versions=versions,
        )
        for scope, ids, stats, versions in columns
    ]
    if step % 5 == 0:
        records.append(Coverage(checked=dict.fromkeys(WORK, step), tensors=dict.fromkeys(WORK, ROWS)))
    record = StepRecord(
        step=step,
        start_ns=start_ns,
        end_ns=start_ns + int((0.98 + noise() / 100) * 1e9),
        phases=[(name, at * 200_000_000, (at + 1) * 200_000_000) for at, name in enumerate(PHASES)],
        seconds={name: 0.2 + noise() / 50 for name in PHASES},
        loss=2 + noise() / 10,
        learning_rate=1e-4 * math.cos(step / 1e6),
        gradient_norm=1 + noise() / 10,
        local_seconds=0.6 + noise() / 50,
        checked=True,
        work=7,
        automatic=True,
    )
    return [*records, record]


def open_agent(folder: Path, cap_mb: float) -> Agent:
    agent = Agent(load_settings({}, strict=True, store_mb=cap_mb), [], Terminal(True), "node")
    agent.serve_only(Source("run", 0, None, "node"), folder, has_gateway=False)
    return agent


def cpu_seconds_a_step(folder: Path, steps: int = 60) -> float:
    agent, spent_s = open_agent(folder, STORE_MB.default), 0.0
    encoders = [Encoder(source, introduction(rank)[0]) for rank, source in enumerate(SOURCES)]
    for step in range(steps):
        for rank, encoder in enumerate(encoders):
            records = [*(introduction(rank) if not step else ()), *step_records(step, table_columns(step))]
            for request in encoder.requests(records):
                began_s = time.process_time()
                agent.take(request.signal, request.body)
                agent.turn()
                spent_s += time.process_time() - began_s
    agent.close()
    return spent_s / steps


def store_steps(folder: Path, steps: int, cap_mb: float) -> None:
    agent, columns = open_agent(folder, cap_mb), table_columns(0)
    keeping, spool = agent.attempts["run", 0].keeping, agent.attempts["run", 0].spool
    for step in range(steps):
        for rank, source in enumerate(SOURCES):
            records = [*(introduction(rank) if not step else ()), *step_records(step, columns)]
            if step % SAVE_EVERY == SAVE_EVERY - 1:
                began = SaveBegan(
                    number=step, path=f"/saves/{step + 1}", step=step + 1, start_ns=step * 10**9
                )
                records += [began, SaveEnded(began=began, end_ns=step * 10**9, end_step=step + 1)]
            keeping.take(Batch(source, records, step + 1, str(rank)), None)
        if step % FINDING_EVERY == FINDING_EVERY - 1:
            finding = Finding(kind="spike", severity="warning", message="a spike", step=step, id=str(step))
            spool.own.findings.append(FindingRow(finding, True, step))
            keeping.note_finding(finding)
        if step % 100 == 0:
            # Stands for the metrics and traces of that time, which keep the store at its cap.
            spool.own.otlp.append(("metrics", 1, bytes(300_000)))
            spool.commit()
    spool.phase = "forwarding"
    agent.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7.0)
    days = parser.parse_args().days
    steps, cap_mb = int(days * 86_400), STORE_MB.default * days / 7
    with tempfile.TemporaryDirectory() as folder:
        cpu_s = cpu_seconds_a_step(Path(folder, "live"))
        store_steps(Path(folder, "week"), steps, cap_mb)
        run = Run(Path(folder, "week"))
        (store,) = run.stores()
        size_mb = store.path.stat().st_size / 2**20
        records_mb = store.query("SELECT sum(length(body)) FROM records")[0][0] / 2**20
        began_s = time.process_time()
        stored_steps = sum(1 for _ in run.records(StepRecord))
        read_s = time.process_time() - began_s
        with_tables = {table.step for _, table in run.records(TensorTable) if isinstance(table, TensorTable)}
        rows = [
            ("Agent's CPU seconds for a step of all ranks", f"{cpu_s:.3f}", at_most(cpu_s, 1)),
            ("File, MiB", f"{size_mb:.0f}", at_most(size_mb, cap_mb)),
            ("Of that records, MiB", f"{records_mb:.0f}", ""),
            ("Step records kept", stored_steps, f"of {steps * RANKS}"),
            ("Saves kept", sum(1 for _ in run.records(SaveEnded)), f"of {steps // SAVE_EVERY * RANKS}"),
            ("Findings kept", len(run.findings()), f"of {steps // FINDING_EVERY}"),
            ("Steps with tables", len(with_tables), ""),
            ("Gaps", len(run.gaps()), ""),
            ("CPU seconds to read all steps", f"{read_s:.1f}", ""),
        ]
    title = f"{days:g} days at a step a second, {RANKS} ranks, {len(SCOPES)} tables of {ROWS} rows"
    print_table(title, ("", "Measured", "Target"), rows)


if __name__ == "__main__":
    main()
