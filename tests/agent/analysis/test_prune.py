"""`rankwatch prune` deletes old runs of ours, and nothing else."""

import contextlib
import json
import sqlite3

import pytest

from rankwatch.settings.retention import duration_s
from rankwatch_agent.analysis.fleet.prune import prune
from rankwatch_agent.analysis.fleet.survey import survey
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.presence import PresenceWriter
from rankwatch_agent.store.spare import spare_path
from rig import cli, run_job, wait_until
from rig.hooks import finding
from rig.peers import AgentProcess
from rig.stored_runs import age, store_run


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if ".fleet" not in path.parts}


def test_only_our_old_delivered_files_go_and_the_fleet_looks_the_same(tmp_path):
    runs = tmp_path / "runs"
    for name in ("old", "resumed", "live", "unsent", "sent", "mixed", "damaged"):
        store_run(runs / name, finding())
    (runs / "linked").symlink_to(store_run(tmp_path / "elsewhere"))
    Cursors(runs / "unsent/agent.0.sqlite").advance("logs http://backend", 0)
    Cursors(runs / "sent/agent.0.sqlite").advance("logs http://backend", 1)
    (runs / "damaged/agent.0.sqlite").write_bytes(b"x" * 5000)
    (runs / "theirs").mkdir()
    for folder in ("theirs", "mixed"):
        for name in ("model.pt", "report.html", "data.0.state"):
            (runs / folder / name).write_text("mine")
        with contextlib.closing(sqlite3.connect(runs / folder / "data.0.sqlite")) as database:
            database.execute("CREATE TABLE records (id)")
    for folder in runs.iterdir():
        age(folder, 31)
    store_run(runs / "resumed", attempt=1)
    PresenceWriter(runs / "live/agent.0.sqlite").show("watching")
    before, fleet = files(tmp_path), json.loads(cli("fleet", runs, "--json").stdout)

    assert "Would delete 3 runs" in cli("prune", runs, "--older-than", "30d", "--dry-run").stdout
    assert files(tmp_path) == before and not (runs / ".fleet").exists()
    done = cli("prune", runs, "--older-than", "30d")

    assert done.returncode == 0, done.stderr
    assert before - files(tmp_path) == {
        *(f"runs/{name}/agent.0.sqlite" for name in ("old", "sent", "mixed")),
        *("runs/old", "runs/sent", "runs/sent/agent.0.cursors"),
    }
    assert "kept unsent: 3 items are not delivered" in done.stdout and "kept live: it is live" in done.stdout
    after = json.loads(cli("fleet", runs, "--json").stdout)
    assert (after["nodes"], after["devices"]) == (fleet["nodes"], fleet["devices"])
    assert [{**run, "path": None} for run in after["runs"]] == [
        {**run, "path": None} for run in fleet["runs"]
    ]
    assert {path.stat().st_mode & 0o777 for path in (runs / ".fleet").iterdir()} == {0o600}

    assert [each.run for each in prune(runs, 86_400, undelivered=True, dry_run=False) if each.deleted] == [
        "unsent"
    ]


def test_a_spare_store_counts_as_part_of_its_run_and_goes_with_it(tmp_path):
    run = store_run(tmp_path / "run")
    Cursors(run / "agent.0.sqlite").advance("logs http://backend", 1)
    age(run, 31)
    spare = store_run(spare_path(run / "agent.0.sqlite").parent, finding())

    def reasons(undelivered=False):
        return [each.reason for each in prune(tmp_path, 86_400, undelivered, dry_run=False)]

    assert reasons() == []
    age(spare, 31)
    assert reasons()[0].startswith("3 items are not delivered")
    assert reasons(undelivered=True) == [None]
    assert not run.exists() and not spare.parent.exists()
    assert [each.host for each in survey([tmp_path]).evidence] == ["node-1"]


def test_only_our_batches_go(tmp_path):
    batches = store_run(tmp_path / "run") / "batches"
    batches.mkdir()
    for name in ("attempt0-training0-step3-rank1.safetensors", "mine.safetensors"):
        (batches / name).write_text("data")

    (result,) = prune(tmp_path, 0, undelivered=False, dry_run=False)

    assert result.left == ["batches"] and files(tmp_path / "run") == {"batches", "batches/mine.safetensors"}


def test_a_run_stays_if_its_summary_cannot_be_kept(tmp_path):
    store_run(tmp_path / "run", finding())
    (tmp_path / ".fleet").touch()

    (result,) = prune(tmp_path, 0, undelivered=False, dry_run=False)

    assert not result.deleted and (tmp_path / "run/agent.0.sqlite").exists()


NAN = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.utils.data.DataLoader([torch.full((4,), value) for value in (1.0, 2.0, float("nan"))]):
    model(x).sum().backward()
    optimizer.step()
"""


def test_nothing_is_left_of_a_real_run(tmp_path):
    env = {"RANKWATCH_RUN_ID": "real", "RANKWATCH_ON_FINDING": "true", "RANKWATCH_KEEP_BATCHES": 1}
    job = run_job(tmp_path, NAN, env=env)
    assert job.alarms() and cli("report", job.run.path).returncode == 0
    assert list(job.run.path.glob("batches/*.safetensors"))
    job.run.stores()[0].path.with_suffix(".errors.txt").write_text("Traceback")
    assert "is a run folder" in cli("prune", job.run.path, "--older-than", "0s").stderr

    cli("prune", job.runs, "--older-than", "0s")

    assert files(job.runs) == set()
    assert "real (pruned)" in cli("fleet", job.runs).stdout


def test_an_age_needs_a_unit_that_cannot_be_mistaken():
    assert {duration_s(text) for text in ("14d", " 14 Days ", "2W", "336h", "20160m")} == {14 * 86_400}
    for text in ("30", "6M", "-1d", "1y", "nand", ""):
        with pytest.raises(ValueError, match="such as 30d"):
            duration_s(text)


def test_a_long_lived_agent_prunes_by_its_retention(tmp_path, keep):
    runs = tmp_path / "runs"
    age(store_run(runs / "old"), 31)
    age(store_run(runs / "a-day-younger"), 29)

    keep(AgentProcess(tmp_path, env={"RANKWATCH_RETENTION": "30d"}))

    wait_until(lambda: not (runs / "old").exists(), "the old run to go")
    assert (runs / "a-day-younger/agent.0.sqlite").exists()
