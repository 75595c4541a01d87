"""A manifest, a snapshot and a health history that commit f0dc508 wrote open whole. Never rewrite them."""

import json
import shutil
from pathlib import Path

import msgspec

from rankwatch import checkpoint
from rankwatch_agent.analysis.snapshot.files import is_snapshot, read_snapshot
from rankwatch_agent.preflight.history import History
from rankwatch_agent.preflight.results import Check, report_of

STORED = Path(__file__).with_name("stored")


def test_a_manifest_of_format_1_vouches_for_its_files_and_names_a_changed_tensor(tmp_path):
    folder = shutil.copytree(STORED / "manifest-1", tmp_path / "checkpoint")

    report = checkpoint.verify(folder)
    assert (report.verdict, report.problems, report.warnings) == ("valid", [], [])
    assert (report.checked.sealed, report.checked.files, report.checked.checksummed_bytes) == (True, 2, 1831)

    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    report = checkpoint.verify(folder)
    assert (report.verdict, [problem.tensor for problem in report.problems]) == ("corrupt", ["bias"])


def test_a_snapshot_of_format_1_gives_every_value():
    path = STORED / "snapshot-1" / "snapshot.json"

    sections = read_snapshot(path)

    assert is_snapshot(path)
    assert sections == json.loads(path.read_text())["sections"]
    assert sections["file config.yaml"] == {"learning_rate": 0.001, "model.layers": 12, "model.tied": True}


def test_a_health_history_of_format_1_is_judged_by_and_loses_nothing_when_it_grows(tmp_path):
    history = History(shutil.copytree(STORED / "history-1", tmp_path / "history"), "node-0")
    then = json.loads(history.path.read_text())["reports"]
    check = msgspec.convert(then[0]["checks"][0], Check)

    assert 0.010 <= history.reference(check).seconds <= 0.012
    history.add(report_of([check], 1))

    *now, _ = json.loads(history.path.read_text())["reports"]
    assert len(now) == 4
    for new, old in zip(now, then, strict=True):
        assert new.pop("checks")[0].items() >= old.pop("checks")[0].items()
        assert new.items() >= old.items()
