"""Run folders of every released format still open, and one of a later format is refused.

`stored/format-N` is never rewritten: a new format adds a folder. In format 1, `run` is an agent's store
of three simulated ranks, less its metrics, and `every-record` has a record of each type with all fields set.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorTable
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.lane import Backlog
from rankwatch_agent.otlp.refusal import Refusal
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.tables import FORMAT_VERSION
from rig import cli
from rig.peers import Backend, stored_items
from rig.simulated_agent import LocalAgent, Rank

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "runs")


def execute(store, sql):
    with contextlib.closing(sqlite3.connect(store)) as connection:
        return connection.execute(sql).fetchall()


def part_of(now, then):
    """`now` without the fields that have been added since `then`."""
    if isinstance(then, dict):
        return {key: part_of(now[key], then[key]) for key in then if key in now}
    return list(map(part_of, now, then)) if isinstance(then, list) else now


def test_the_format_that_is_written_today_has_a_kept_run():
    (store,) = open_run(STORED / f"format-{FORMAT_VERSION}" / "run").stores()

    assert store.format_version() == FORMAT_VERSION


def test_a_run_of_format_1_gives_its_steps_tensors_finding_and_queue(format_1):
    run = open_run(format_1 / "run")

    steps = [(source.rank, record.step, record.loss) for source, record in run.records(StepRecord)]
    assert steps == [(rank, *step) for rank in range(3) for step in ((0, 2.5), (1, 2.25))]
    _, table = list(run.records(TensorTable))[3]
    assert (table.ids.tolist(), table.stats["norm"].tolist()) == ([0, 1], [2, 2])
    assert table.stats["fingerprint"][:, 0].tolist() == [1, 12346]
    assert [(one.kind, one.step, one.ranks, one.tensor) for one in run.findings()] == [
        ("replica_divergence", 1, [1], "layers.1.weight")
    ]
    assert [log.event_name for _, log in stored_items(run, "logs")] == [
        "rankwatch.attempt.started",
        "rankwatch.finding",
        "rankwatch.attempt.ended",
    ]
    (store,) = run.stores()
    # The first of them had been delivered there.
    assert (
        Backlog(store, Cursors(store.path)).queued(Destination("logs", "http://collector:4318/v1/logs")) == 2
    )
    assert run.dropped() == {}


def test_commands_work_on_a_run_of_format_1(format_1, keep):
    backend = keep(Backend())

    assert "layers.1.weight" in json.dumps(json.loads(cli("findings", format_1 / "run", "--json").stdout))
    assert cli("flush", format_1 / "run", "--to", backend.url).returncode == 0
    assert sorted(backend.span_names()) == ["rankwatch.finding", *["train.step"] * 3]


def test_no_record_type_or_field_of_format_1_has_been_renamed_or_removed(format_1):
    """A reader passes over what it does not know, so nothing else would show it."""
    ((body,),) = execute(format_1 / "every-record" / "node-0.0.sqlite", "SELECT body FROM records")
    stored = msgspec.msgpack.decode(body)["records"]

    read = [record for _, record in open_run(format_1 / "every-record").records()]

    assert len(read) == len(stored) > 30
    assert part_of(msgspec.msgpack.decode(msgspec.msgpack.encode(read)), stored) == stored


def test_a_later_format_is_refused_by_commands_and_agents_and_left_as_it_is(format_1, keep, caplog):
    store, rank = format_1 / "run" / "agent.0.sqlite", Rank(0, 1)
    execute(store, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    content = store.read_bytes()
    cause = f"store format {FORMAT_VERSION + 1}, and this rankwatch reads up to {FORMAT_VERSION}: upgrade"

    refused = cli("findings", store.parent)
    with pytest.raises(Refusal, match="cannot write"):
        keep(LocalAgent(format_1)).send(rank, rank.introduction())

    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 2 and cause in line
    assert cause in caplog.text
    assert store.read_bytes() == content


def test_a_run_of_format_2_gives_its_packed_steps():
    steps = [record for _, record in open_run(STORED / "format-2" / "run").records(StepRecord)]

    assert [(step.step, step.loss, step.seconds) for step in steps] == [
        (step, 1 / (step + 1), {"data": 0.25}) for step in range(40)
    ]
    assert (steps[9].start_ns, steps[9].end_ns) == (10 * 10**9, 11 * 10**9)
