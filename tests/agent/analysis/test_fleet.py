"""`rankwatch fleet` names the node that keeps failing, and never one that only ran a faulty job."""

import json
import shutil
import time

import pytest

from rankwatch.schema.agent import HALTED
from rankwatch.schema.checkpoints import SAVE
from rankwatch.schema.history import Restored, SaveId, SaveNote
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.records import Event
from rankwatch_agent.analysis.fleet import survey as surveying
from rankwatch_agent.analysis.fleet.survey import survey
from rankwatch_agent.analysis.fleet.suspects import rank_suspects, write_exclude_file
from rankwatch_agent.errors import CommandError
from rankwatch_agent.preflight.history import History
from rankwatch_agent.preflight.pairing import ALL_REDUCE, Pairing
from rankwatch_agent.preflight.results import Check, report_of
from rankwatch_agent.store.presence import PresenceWriter
from rig import REPO, cli
from rig.hooks import finding
from rig.stored_runs import NODES, store_run

STORED = REPO / "tests/agent/store/stored"
HALT = Event(HALTED, 1)
SLOW = {"pattern": "steady", "cause": "compute"}


def verdicts(folder):
    found = survey([folder])
    assert found.unread == []
    return [(node.host, node.exclude) for node in rank_suspects(found.evidence, found.repairs)[0]]


def preflight(folder, host, *checks):
    (folder / ".preflight").mkdir(exist_ok=True)
    made = [Check(**{"name": "memory", "detail": "", **check}, node=host, host=host) for check in checks]
    History(folder / ".preflight", host).add(report_of(made, time.time_ns()))


def test_runs_have_their_state_and_goodput_and_the_worst_node_comes_first(tmp_path):
    store_run(tmp_path / "healthy")
    store_run(tmp_path / "cut-off", exits=False)
    PresenceWriter(store_run(tmp_path / "live", exits=False) / "agent.0.sqlite").show("watching")
    store_run(tmp_path / "flip", finding(ranks=[2]))
    store_run(tmp_path / "xid", finding("hardware", ranks=[2], evidence={"gpu": "GPU-7"}), more=[HALT])
    store_run(tmp_path / "recovered", finding("canary", ranks=[1]), finding(ranks=[1]))
    store_run(tmp_path / "recovered", attempt=1)
    (tmp_path / "notes").mkdir()
    listed = tmp_path / "bad.txt"

    done = cli("fleet", tmp_path, tmp_path / "flip", "--json", "--exclude-file", listed, "--max-percent", 50)

    fleet = json.loads(done.stdout)
    assert {run["name"]: run["state"] for run in fleet["runs"]} == {
        "healthy": "finished",
        "cut-off": "lost",
        "live": "running",
        "flip": "spoilt",
        "xid": "halted",
        "recovered": "finished",
    }
    assert fleet["runs"][0]["goodput"] == pytest.approx(0.8)
    assert [(node["host"], node["runs"]) for node in fleet["nodes"]] == [
        ("node-2", ["flip", "xid"]),
        ("node-1", ["recovered"]),
    ]
    assert {(one["host"], one["device"]) for one in fleet["devices"]} >= {
        ("node-2", "GPU-7"),
        ("node-1", "cuda:0"),
    }
    assert (done.returncode, listed.read_text()) == (1, "node-1\nnode-2\n")

    refused = cli("fleet", tmp_path, "--exclude-file", listed)
    assert refused.returncode == 2 and "2 of the 4 nodes seen is over 10%" in refused.stderr
    assert "Keep jobs off node-2, node-1." in refused.stdout and listed.read_text() == "node-1\nnode-2\n"

    cli("fleet", tmp_path, "--repaired", "node-2")
    assert verdicts(tmp_path) == [("node-1", True)]
    store_run(tmp_path / "again", finding(ranks=[2]))
    assert ("node-2", True) in verdicts(tmp_path)


def test_a_runs_state_is_that_of_the_weights_that_it_ended_with(tmp_path):
    store_run(tmp_path / "bad-file", finding("checkpoint", evidence={"operation": SAVE, "cause": "corrupt"}))
    store_run(tmp_path / "hung-and-went-on", finding("hang"))
    store_run(tmp_path / "crashed", more=[RankEnd(cause="signal", step=8, last_progress_ns=1)])
    for name, step in (("from-before", 3), ("from-after", 6)):
        store_run(tmp_path / name, finding("non_finite", step=4), more=[HALT])
        note = SaveNote(SaveId(name, 0, 0, step, 1, "save.pt"))
        store_run(tmp_path / name, attempt=1, more=[Restored(step, 2, note, is_resume=True)])

    assert {run.name: run.state for run in survey([tmp_path]).runs} == {
        "bad-file": "finished",
        "hung-and-went-on": "finished",
        "crashed": "failed",
        "from-before": "finished",
        "from-after": "spoilt",
    }


def test_a_jobs_own_faults_count_against_no_node_however_often_they_come(tmp_path):
    vote = {"majority": True, "element": 5}
    for number in range(4):
        store_run(
            tmp_path / f"run-{number}",
            *(finding(kind) for kind in ("non_finite", "hang", "rank_failure", "optimizer_state")),
            finding(severity="info"),
            finding("straggler", "warning", evidence={**SLOW, "cause": "input"}),
            finding("replica_divergence", ranks=[0, 1], evidence={**vote, "majority": False}),
            finding("outside_write", "info", evidence={"tensors": ["scale"]}),
            finding("replica_divergence", tensor="scale", evidence=vote),
            *(finding(step=9, ranks=[rank], tensor="w") for rank in range(4)),
        )
    for attempt, hosts in enumerate((NODES, NODES[::-1])):
        store_run(tmp_path / "follows-the-job", finding(tensor="w"), hosts=hosts, attempt=attempt)

    assert verdicts(tmp_path) == []


def test_straggling_counts_only_in_several_jobs(tmp_path):
    for number, expected in enumerate([[], [("node-1", False)], [("node-1", True)]]):
        slow = (finding("straggler", "warning", step, evidence=SLOW) for step in range(5))
        store_run(tmp_path / f"run-{number}", *slow)
        assert verdicts(tmp_path) == expected


def test_a_passed_preflight_clears_a_slow_node_but_not_a_wrong_result_and_a_tie_excludes_nobody(tmp_path):
    preflight(tmp_path, "slow", {"status": "fail", "fault": "slow"})
    preflight(tmp_path, "wrong", {"status": "fail", "fault": "wrong"})
    assert dict(verdicts(tmp_path)) == {"slow": True, "wrong": True}
    pairing = Pairing({0: "a", 1: "b"}, {})
    pairing.record({(0, 1): Check(name=ALL_REDUCE, status="fail", fault="hung", detail="")})
    for _ in range(3):
        preflight(tmp_path, "a", {"name": ALL_REDUCE, "status": "fail", "detail": pairing.verdict(0).detail})
    for host in ("slow", "wrong"):
        preflight(tmp_path, host, {"status": "pass"})

    assert verdicts(tmp_path) == [("wrong", True), ("a", False)]


def test_a_pod_is_known_by_its_node(tmp_path):
    store_run(
        tmp_path / "run",
        finding(),
        hosts=["gpt-0", "gpt-1"],
        resource=lambda pod: {"k8s.node.name": f"n{pod[-1]}"},
    )

    assert verdicts(tmp_path) == [("n1", True)]


def test_released_folders_open_and_a_damaged_one_is_named_and_hides_no_other(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)
    (store_run(tmp_path / "damaged") / "agent.0.sqlite").write_bytes(b"x" * 5000)

    found = survey([tmp_path], [STORED / "history-1"])

    assert {run.name for run in found.runs} == {"run", "every-record"}
    assert len(found.unread) == 1 and "damaged" in found.unread[0]


def test_a_long_run_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(surveying, "CACHE_FROM_S", 0)
    monkeypatch.setattr(surveying, "private_folder", lambda: tmp_path)
    read, summarise = [], surveying.summarise
    monkeypatch.setattr(surveying, "summarise", lambda folder: read.append(folder) or summarise(folder))
    store_run(tmp_path / "run")
    assert verdicts(tmp_path) == verdicts(tmp_path) == [] and len(read) == 1

    store_run(tmp_path / "run", finding(), attempt=1)

    assert verdicts(tmp_path) == [("node-1", True)]


def test_many_runs_are_read_side_by_side_with_the_same_result(tmp_path):
    store_run(tmp_path / "0", finding())
    for number in range(1, 70):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))

    (node,) = json.loads(cli("fleet", tmp_path, "--json").stdout)["nodes"]

    assert len(node["runs"]) == 70


@pytest.mark.parametrize(
    ("hosts", "nodes", "max_percent", "is_written"),
    [
        ([], 1, None, True),
        (["a"], 2, None, True),
        (["a", "b"], 20, None, True),
        (["a"], 1, 100, True),
        (["a"], 1, None, False),
        (["a", "b"], 19, None, False),
        (["a"], 4, 20, False),
        (["n[1-99]"], 100, None, False),
    ],
)
def test_the_exclude_file_never_names_too_many(tmp_path, hosts, nodes, max_percent, is_written):
    (path := tmp_path / "bad.txt").write_text("earlier\n")
    if is_written:
        write_exclude_file(path, hosts, nodes, max_percent)
    else:
        with pytest.raises(CommandError, match="is left as it was"):
            write_exclude_file(path, hosts, nodes, max_percent)

    assert path.read_text().split() == (hosts if is_written else ["earlier"])
