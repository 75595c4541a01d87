"""A store keeps what it has committed through damage and a size cap, and can be read while it is written."""

import shutil
import threading

import pytest

from rankwatch.schema.agent import DROPPED
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Batch, Event
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorTable
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.lane import Backlog, Lane
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.store import cap
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.presence import PresenceWriter
from rankwatch_agent.store.run_folder import Run, open_run
from rankwatch_agent.store.synthetic import write_run
from rankwatch_agent.store.tables import FindingRow
from rankwatch_agent.store.writer import Store, Write
from rig.peers import Backend, spans_body
from rig.simulated_agent import Rank

SOURCE = Rank(0, 1).source


def events(*names):
    return Write(batches=[(Batch(SOURCE, [Event(name=name, time_ns=1)]), None) for name in names])


def event_names(run):
    return [record.name for _, record in run.records(Event)]


def test_the_size_cap_gives_things_up_in_the_stated_order_and_says_so(tmp_path, keep):
    store, rank = keep(Store(tmp_path, "node.0")), Rank(0, 1, tensors=100)
    finding = Finding(kind="spike", severity="warning", message="first", id="1")
    write = Write(
        batches=[(Batch(SOURCE, rank.introduction()), None)], findings=[FindingRow(finding, True, 1)]
    )
    for step in range(100):
        write.batches.append((Batch(SOURCE, rank.step(step, logged={"x" * 9000: 1})), None))
        write.otlp.append(("traces", 1, spans_body("x" * 20_000)))
    store.commit(write)
    run, order = Run(tmp_path), []

    for cap_bytes in range(store.used_bytes(), 200_000, -100_000):
        order += [what for what in cap.SizeCap(store, cap_bytes).enforce({"traces": 50}) if what not in order]
        assert store.used_bytes() <= cap_bytes

    assert order == [cap.DELIVERED, cap.TABLES, cap.UNDELIVERED, cap.STEPS]
    steps = [record.step for _, record in run.records(StepRecord)]
    assert steps == list(range(steps[0], 100))
    assert [table.step for _, table in run.records(TensorTable)] == [0]
    assert run.findings() == [finding]
    assert run.dropped() == {cap.DELIVERED: 50, cap.TABLES: 99, cap.UNDELIVERED: 50, cap.STEPS: steps[0]}


def test_a_torn_last_write_costs_only_itself(tmp_path, keep):
    store = keep(Store(tmp_path / "live", "node.0"))
    store.commit(events("kept"))
    # With a small cache, SQLite writes into the file long before the commit.
    store.query("PRAGMA cache_size = 1")
    with store.transaction():
        store.query("UPDATE records SET body = zeroblob(1000000)")
        shutil.copytree(tmp_path / "live", tmp_path / "torn")
    torn = tmp_path / "torn" / "node.0.sqlite"
    content = torn.read_bytes()[:-1234]
    torn.write_bytes(content)
    assert len(content) > 500_000

    assert event_names(open_run(tmp_path / "torn")) == ["kept"]
    assert torn.read_bytes() == content
    keep(Store(torn.parent, "node.0")).commit(events("later"))
    assert event_names(open_run(tmp_path / "torn")) == ["kept", "later"]


def test_rows_whose_bytes_changed_on_disk_are_counted_and_passed_over(tmp_path, keep):
    store = Store(tmp_path, "node.0")
    store.commit(
        events("one", "DAMAGED", "three"), Write(otlp=[("traces", 1, spans_body(n)) for n in ("DAMAGED", 2)])
    )
    store.close()
    store.path.write_bytes(store.path.read_bytes().replace(b"DAMAGED", b"DAMAGEd"))
    run, backend, counters = open_run(tmp_path), keep(Backend()), Counters()

    assert event_names(run) == ["one", "three"]
    assert run.dropped() == {"damaged batches": 1}
    Lane(Destination("traces", f"{backend.url}/v1/traces"), counters).advance(
        Backlog(*run.stores(), Cursors(store.path))
    )
    assert (backend.span_names(), counters.total(DROPPED)) == (["2"], 1)


def test_a_finding_that_is_damaged_on_disk_is_an_error_and_not_a_clean_run(tmp_path):
    write_run(tmp_path, findings=[Finding(kind="spike", severity="warning", message="DAMAGED")])
    store = tmp_path / "node-a.0.sqlite"
    store.write_bytes(store.read_bytes().replace(b"DAMAGED", b"DAMAGE\xff"))

    with pytest.raises(CommandError, match="a finding that is damaged"):
        open_run(tmp_path).findings()


def test_a_follower_gets_every_record_once_while_the_agent_writes(tmp_path, keep):
    store, names = keep(Store(tmp_path, "node.0")), [f"{number:x>3000}" for number in range(300)]
    PresenceWriter(store.path).show("watching")
    writer = threading.Thread(target=lambda: [store.commit(events(name)) for name in names])
    follower, seen = Run(tmp_path).follow(Event), []

    writer.start()
    while writer.is_alive():
        seen += follower.read()
    seen += follower.read()

    assert [record.name for _, record in seen] == names


def test_a_parent_folder_stands_for_its_newest_run(tmp_path):
    for name in ("b-older", "a-newer"):
        write_run(tmp_path / name, [(SOURCE, Event(name=name, time_ns=1))])

    assert event_names(open_run(tmp_path)) == ["a-newer"]


def test_what_is_no_run_is_refused_with_the_cause(tmp_path):
    def refusal(path):
        with pytest.raises(CommandError) as raised:
            open_run(path)
        return str(raised.value)

    assert "no such folder" in refusal(tmp_path / "absent")
    assert "holds no run" in refusal(tmp_path)
    store = write_run(tmp_path / "run") / "node-a.0.sqlite"
    store.write_bytes(b"not a database" * 1000)
    assert "cannot be read" in refusal(tmp_path)
