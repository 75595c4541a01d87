"""At `auto` a long run fits in its store, with every step, finding and save."""

import math
import random

import pytest
from msgspec.structs import replace

from rankwatch.schema.checkpoints import SaveBegan
from rankwatch.schema.monitors import MonitorPlan
from rankwatch.schema.records import Batch, Coverage, RankInfo
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorNames, TensorTable
from rankwatch_agent.analysis.goodput import goodput
from rankwatch_agent.pipeline.keeping import Keeping
from rankwatch_agent.store import compaction
from rankwatch_agent.store.packed_steps import pack_steps, unpack_steps
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.writer import Write
from rig.simulated_agent import LocalAgent, Rank


def steps_with_tables(folder, rank=0):
    return {table.step for source, table in Run(folder / "run").records(TensorTable) if source.rank == rank}


def test_a_long_run_keeps_every_step_finding_and_save_within_the_cap(tmp_path, keep, monkeypatch):
    monkeypatch.setattr(compaction, "_PIECE_BYTES", 20_000)
    agent, ranks = keep(LocalAgent(tmp_path, store_mb=1)), [Rank(rank, 3, tensors=10) for rank in range(3)]
    sent = {rank: [] for rank in ranks}
    for first in range(0, 3000, 20):
        for number, rank in enumerate(ranks):
            records = [] if first else rank.introduction()
            for step in range(first, first + 20):
                odd = 3 if (step, number) == (1501, 1) else None
                phases, loss = [("data", 0, 5), ("forward", 5, 9)], 1 + 1 / (step + 7)
                records += rank.step(
                    step, odd, automatic=True, loss=loss, phases=phases, logged={"x" * 200: 1.0}
                )
                sent[rank].append(records[-1])
                if step % 500 == 250:
                    records.append(SaveBegan(number=step, path=f"/{step}", step=step + 1, start_ns=1))
            agent.send(rank, [*records, Coverage(checked={"steps": first + 20})])
        if first == 1500:
            agent.turn_until(lambda: agent.terminal.lines)
    agent.finish()
    run = Run(tmp_path / "run")

    assert run.stores()[0].path.stat().st_size < 2**20
    assert (run.dropped(), run.gaps()) == ({}, [])
    assert [(finding.kind, finding.step) for finding in run.findings()] == [("replica_divergence", 1501)]
    for rank in ranks:
        stored = [record for source, record in run.records(StepRecord, SaveBegan) if source == rank.source]
        steps = [record for record in stored if isinstance(record, StepRecord)]
        assert [replace(step, phases=[]) for step in steps] == [
            replace(step, phases=[]) for step in sent[rank]
        ]
        assert steps[1501] == sent[rank][1501] and steps[1301].phases == [("data", 0, 0)]
        saves = [
            (stored[at - 1].step, one.step) for at, one in enumerate(stored) if isinstance(one, SaveBegan)
        ]
        assert saves == [(step, step + 1) for step in range(250, 3000, 500)]
    tables = steps_with_tables(tmp_path)
    assert {0, 250, 251, 1500, 1501, 1502, 2999} <= tables and len(tables) < 100
    assert tables == steps_with_tables(tmp_path, rank=2)
    assert [record.checked for _, record in run.records(Coverage)][-1] == {"steps": 3000}
    assert goodput(run).seconds["productive"] == pytest.approx(3000)
    assert run.stores()[0].format_version() == 2


@pytest.mark.parametrize("automatic", [False, True])
def test_a_set_interval_or_a_monitor_keeps_every_table(tmp_path, keep, automatic):
    agent, rank = keep(LocalAgent(tmp_path, store_mb=1)), Rank(0, 1, tensors=20)
    plan = [MonitorPlan(statistics={"weight_before": ["norm"]})] if automatic else []
    steps = [record for step in range(100) for record in rank.step(step, automatic=automatic)]
    agent.send(rank, rank.introduction() + plan + steps)

    assert steps_with_tables(tmp_path) == set(range(100))


def test_of_a_thousand_checks_of_20_mb_a_handful_are_written():
    rank, write = Rank(0, 1, tensors=20_004), Write()
    keeping, (table, record) = Keeping(1 << 30, 0, lambda: write), rank.step(0, automatic=True)
    for step in range(1000):
        keeping.take(Batch(rank.source, [replace(one, step=step) for one in [table] * 10 + [record]]), None)

    written = {
        one.step for batch, _ in write.batches for one in batch.records if isinstance(one, TensorTable)
    }
    assert 0 in written and 3 <= len(written) <= 8


def test_an_agent_takes_over_a_thinned_store_and_finds_only_what_is_new(tmp_path, keep):
    ranks = [Rank(rank, 3, tensors=50) for rank in range(3)]
    for steps in (range(60), range(60, 90)):
        agent = LocalAgent(tmp_path, store_mb=1)
        for step in steps:
            for number, rank in enumerate(ranks):
                records = rank.step(step, 3 if (step, number) == (75, 1) else None, automatic=True)
                agent.send(rank, records if step else rank.introduction() + records)
        if steps.start:
            agent.finish()
        agent.close()
    run = Run(tmp_path / "run")

    assert [(finding.step, finding.tensor) for finding in run.findings()] == [(75, "layers.3.weight")]
    assert run.gaps() == []


def test_what_is_sent_again_is_stored_once_also_by_the_next_agent(tmp_path, keep):
    rank = Rank(0, 1)
    numbered = list(rank.encoder.requests(rank.introduction() + rank.step(0)))
    again = list(rank.encoder.introduction(rank.introduction()))
    for _ in range(2):
        agent = LocalAgent(tmp_path)
        for request in again + numbered + again + numbered:
            agent.post(request)
        agent.close()

    stored = [type(record) for source, record in Run(tmp_path / "run").records() if source.rank == 0]
    assert stored == [RankInfo, TensorNames, TensorTable, StepRecord]


def test_packed_steps_come_back_as_they_were():
    draw = random.Random(0)
    odd = [None, 0.1, -0.0, math.inf, 1e-320, 1e300]
    steps = [
        StepRecord(
            step=draw.randrange(10**6),
            start_ns=draw.randrange(2**61),
            end_ns=draw.randrange(2**61),
            phases=[("forward", 3, 4)] * draw.randrange(3),
            seconds=dict.fromkeys(draw.sample(["data", "gc", ""], draw.randrange(3)), 0.25),
            loss=draw.choice(odd),
            logged={name: draw.random() for name in draw.sample("abc", draw.randrange(3))},
            skipped=draw.random() < 0.5,
            non_finite_local_gradient=draw.choice([None, "stem"]),
        )
        for _ in range(203)
    ]

    assert unpack_steps(pack_steps(steps, range(len(steps)))) == steps
    assert math.isnan(unpack_steps(pack_steps([replace(steps[0], loss=math.nan)], ()))[0].loss)
