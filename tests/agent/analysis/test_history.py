"""Which saves a finding spoils, on made-up records."""

import os
import shutil
import time

import pytest

from rankwatch.probes.save_notes import SaveNotes, content_keys
from rankwatch.schema.agent import RecordGap
from rankwatch.schema.checkpoints import SaveBegan, SaveEnded
from rankwatch.schema.findings import Finding
from rankwatch.schema.history import SaveId, SaveNote
from rankwatch.schema.records import Coverage, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.history import History, TrainingKey
from rankwatch_agent.analysis.saves import Veto
from rankwatch_agent.node.saves.location import current_stamp
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.synthetic import write_run
from rig import cli

RANK = Source("run", 0, 0, "node-a")


def stored(tmp_path, records, findings=()):
    return open_run(write_run(tmp_path / "run", [(RANK, one) for one in records], findings))


@pytest.mark.parametrize(
    ("kind", "severity", "evidence", "standings"),
    [
        ("non_finite", "critical", {"first_seen_in": "loss"}, "gggggggss"),
        ("weight_corruption", "critical", {}, "ggggggsss"),
        ("replica_divergence", "critical", {"last_agreed_step": 3}, "ggggddsss"),
        ("replica_divergence", "critical", {"last_agreed_step": None}, "ddddddsss"),
        ("recompute_mismatch", "critical", {"first_step_in_doubt": 2}, "gggddddss"),
        ("canary", "critical", {}, "gggggddss"),
        ("weight_corruption", "info", {}, "ggggggggg"),
    ],
)
def test_each_kind_spoils_on_its_own_evidence_and_only_its_training(
    tmp_path, kind, severity, evidence, standings
):
    steps = [StepRecord(step=step, start_ns=step, end_ns=step + 1, checked=not step % 4) for step in range(9)]
    finding = Finding(kind=kind, severity=severity, message="", step=6, evidence=evidence)
    history = History(stored(tmp_path, steps, [finding]))

    letters = {"good": "g", "in doubt": "d", "spoilt": "s"}
    for training, expected in enumerate((standings, "g" * 9)):
        found = (history.standing(TrainingKey(0, training), step, step).word for step in range(9))
        assert "".join(map(letters.get, found)) == expected


def test_a_record_with_a_gap_vouches_for_nothing_after_it(tmp_path):
    before, after, copy = (tmp_path / name for name in ("before.pt", "after.pt", "copy.pt"))
    before.write_bytes(b"before")
    began = SaveBegan(number=0, path=str(before), step=1, start_ns=time.time_ns())
    stamp, content = current_stamp(str(before), ""), content_keys(str(before))
    save = SaveEnded(began=began, end_ns=began.start_ns, end_step=1, stamp=stamp, content=content)
    gap = RecordGap(since_ns=began.start_ns + 1, why="the disk was full")
    after.write_bytes(b"after")
    shutil.copy(before, copy)
    for path in (after, copy):
        os.utime(path, ns=(gap.since_ns + 10**9,) * 2)
    rank = RankInfo(instance_id="0", host="a", pid=1, process_start_ns=0)
    run = stored(tmp_path, [rank, Coverage(checked={"steps": 1}), save, gap])

    veto = Veto(run)
    assert (veto(str(before)), veto(str(copy))) == (None, None)
    assert "the disk was full" in veto(str(after))
    summary = cli("findings", run.path).stdout
    assert "The record has a gap" in summary and "Nothing wrong" not in summary
    for_scripts = cli("findings", run.path, "--json")
    assert (for_scripts.returncode, for_scripts.stdout.strip()) == (1, "[]")
    assert "the disk was full" in for_scripts.stderr


def test_saves_with_equal_content_are_told_apart_by_name_or_not_at_all(tmp_path):
    notes = SaveNotes(tmp_path / "runs")
    for name in ("1.pt", "2.pt", "other.pt"):
        (tmp_path / name).write_bytes(bytes(300_000))
    for step in (1, 2):
        path = str(tmp_path / f"{step}.pt")
        notes.keep(content_keys(path), SaveNote(SaveId("run", 0, 0, step, 0, path)))

    assert notes.find(str(tmp_path / "1.pt")).save.step == 1
    assert notes.find(str(tmp_path / "other.pt")) is None
