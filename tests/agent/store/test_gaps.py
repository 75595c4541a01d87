"""Judging does not wait for the store, and the record says where it cannot vouch."""

import shutil
import time

import pytest

from rankwatch.schema.checkpoints import SaveBegan
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.otlp.refusal import Refusal
from rankwatch_agent.pipeline.ledger import Ledger
from rankwatch_agent.store import gaps
from rankwatch_agent.store.run_folder import Run
from rankwatch_agent.store.spare import has_spare
from rig.peers import spans_body
from rig.simulated_agent import LocalAgent, Rank, Terminal

SAVE = SaveBegan(number=0, path="/saves/3", step=3, start_ns=1)


@pytest.fixture
def ranks():
    return [Rank(rank, 3, tensors=100) for rank in range(3)]


def train(agent, ranks, steps, faulty_step=None):
    for step in steps:
        for number, rank in enumerate(ranks):
            records = rank.step(step, 3 if (step, number) == (faulty_step, 1) else None, traced=True)
            agent.send(rank, records if step else rank.introduction() + records)


def assert_whole(run):
    assert [(finding.kind, finding.step) for finding in run.findings()] == [("replica_divergence", 3)]
    assert [record for _, record in run.records(SaveBegan)] == [SAVE]
    assert [record.step for source, record in run.records(StepRecord) if source.rank == 0] == list(range(5))


def test_on_a_full_disk_ranks_are_judged_other_senders_refused_and_all_is_written_later(
    tmp_path, keep, ranks, caplog
):
    agent, run = keep(LocalAgent(tmp_path)), Run(tmp_path / "run")
    train(agent, ranks, range(2))
    store, full_ns = agent.agent.attempts["run", 0].spool.store, time.time_ns()
    store.query("PRAGMA max_page_count = 1")

    train(agent, ranks, range(2, 5), faulty_step=3)
    agent.send(ranks[0], [SAVE])
    agent.turn_until(lambda: agent.terminal.lines)
    assert_whole(run)
    assert caplog.text.count("findings and saves are kept in /") == 1
    agent.agent._home.store.query("PRAGMA max_page_count = 1")
    refused = agent.agent.take("traces", spans_body("x" * 50_000))
    agent.agent.turn()
    with pytest.raises(Refusal):
        refused()

    store.query("PRAGMA max_page_count = 100000")
    agent.turn_until(lambda: not has_spare(store.path))
    agent.finish()
    assert_whole(run)
    (gap,) = run.gaps()
    assert gap.why == gaps.UNWRITABLE and 0 < gap.since_ns <= full_ns


def test_a_folder_that_cannot_be_made_at_first_gets_everything_once_it_can(tmp_path, keep, ranks):
    agent, run = keep(LocalAgent(tmp_path)), Run(tmp_path / "run")
    run.path.write_text("in the way")

    train(agent, ranks, range(5), faulty_step=3)
    agent.send(ranks[0], [SAVE])
    agent.turn_until(lambda: agent.terminal.lines)
    run.path.unlink()
    agent.turn_until(run.stores)

    assert_whole(run)
    assert run.gaps() == [(0, 0, gaps.UNWRITABLE)]


def test_a_deleted_folder_is_made_again_with_what_it_held(tmp_path, keep, ranks):
    agent, run = keep(LocalAgent(tmp_path)), Run(tmp_path / "run")
    train(agent, ranks, range(2))
    agent.send(ranks[0], [SAVE])
    shutil.rmtree(run.path)

    train(agent, ranks, range(2, 5), faulty_step=3)
    agent.finish()

    assert_whole(run)
    assert [gap.why for gap in run.gaps()] == [gaps.DELETED]


@pytest.mark.parametrize("lost_in", ["queue", "outbox"])
def test_records_that_a_rank_lost_are_a_gap_from_its_last_whole_step(tmp_path, keep, lost_in):
    agent, rank = keep(LocalAgent(tmp_path)), Rank(0, 1)
    agent.send(rank, [*rank.introduction(), *rank.step(0), Coverage()])
    if lost_in == "outbox":
        list(rank.encoder.requests(rank.step(1)))
    agent.send(rank, [*rank.step(2), Coverage(dropped_records=int(lost_in == "queue"))])

    assert Run(tmp_path / "run").gaps() == [(0, 2 * 10**9, gaps.LOST_BY_RANK)]


def test_an_agent_that_ends_early_leaves_a_gap_after_the_last_step_of_all_ranks(tmp_path, ranks):
    agent, run = LocalAgent(tmp_path), Run(tmp_path / "run")
    train(agent, ranks, range(2))
    train(agent, ranks[:1], [2])
    assert run.gaps() == []
    agent.close()

    assert run.gaps() == [(0, 3 * 10**9, gaps.NO_LAST_VERDICT)]


def test_a_finding_is_printed_and_counted_again_only_when_it_has_become_graver():
    terminal = Terminal()
    ledger = Ledger([], terminal)
    for severity in ("info", "warning", "warning", "critical", "warning"):
        ledger.enter(Finding(kind="hardware", severity=severity, message="hot", id="1"), own=True)
    ledger.enter(
        Finding(kind="hardware", severity="critical", message="hotter", id="1", revision=2), own=True
    )

    assert [line.split()[1] for line in terminal.lines] == ["warning", "critical"]
    assert [(own.kind, own.severity) for own in ledger.own_findings()] == [("hardware", "critical")]
    assert [(finding.severity, finding.message) for finding in ledger.findings] == [("critical", "hotter")]
