"""Manifests and commit markers."""

import hashlib
import json
import os
import shutil
import time

import pytest
import torch
import xxhash

from rankwatch.checkpoint import CheckpointError, scan, seal, verify
from rig.checkpoint_samples import WRITERS, cut, files_of, flip, only_problem, weights, write

MANIFEST, MARKER = "rankwatch-manifest.json", "rankwatch-commit.json"
SHARD = "model-00003-of-00003.safetensors"


@pytest.fixture
def sealed(tmp_path):
    folder = write("sharded", tmp_path)
    assert seal(folder).verdict == "valid"
    return folder


@pytest.mark.parametrize("kind", WRITERS)
def test_a_sealed_checkpoint_is_valid_and_its_files_are_untouched(tmp_path, kind):
    path = write(kind, tmp_path)
    before = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files_of(path)}
    seal(path)
    report = verify(path)
    assert (report.verdict, report.warnings, report.checked.sealed) == ("valid", [], True)
    assert report.checked.checksummed_bytes == sum(len(content) for content, _ in before.values())
    assert before == {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in before}
    assert len(files_of(tmp_path)) == len(before) + 2


@pytest.mark.parametrize(
    ("algorithm", "digest"),
    [
        ("xxh3_128", xxhash.xxh3_128_hexdigest(b"123456789")),
        ("sha256", hashlib.sha256(b"123456789").hexdigest()),
        ("crc32c", "e3069283"),
    ],
)
def test_each_hash_is_the_real_algorithm(tmp_path, algorithm, digest):
    (tmp_path / "data").write_bytes(b"123456789")
    seal(tmp_path, algorithm=algorithm)
    assert json.loads((tmp_path / MANIFEST).read_text())["files"] == [
        {"path": "data", "size_bytes": 9, "digest": digest}
    ]
    (tmp_path / "data").write_bytes(b"123456788")
    assert verify(tmp_path).verdict == "corrupt"


@pytest.mark.parametrize("task_bytes", [1 << 16, 1 << 30])
def test_a_large_file_gets_the_same_seal_whether_or_not_its_reading_is_split(
    tmp_path, monkeypatch, task_bytes
):
    monkeypatch.setattr(scan, "_TASK_BYTES", task_bytes)
    monkeypatch.setattr(scan, "_CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    state = {f"layer{at}.weight": torch.randn(300_001).half() for at in range(4)}
    path = write("safetensors", tmp_path, state)
    seal(path)
    (entry,) = json.loads((tmp_path / f".{path.name}.{MANIFEST}").read_text())["files"]
    assert entry["digest"] == xxhash.xxh3_128_hexdigest(path.read_bytes())
    flip(state["layer2.weight"], path, element=300_000)
    assert only_problem(verify(path)).tensor == "layer2.weight"
    state["layer3.weight"][-1] = torch.inf
    assert only_problem(verify(write("torch", tmp_path, state))).tensor == "layer3.weight"


def test_the_marker_holds_the_manifest_s_hash_the_time_and_the_owners(tmp_path):
    folder = write("dcp", tmp_path)
    before_ns = time.time_ns()
    seal(folder)
    marker = json.loads((folder / MARKER).read_text())
    assert marker["manifest_sha256"] == hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest()
    assert (marker["version"], marker["owners"]) == (1, {"0": ["__0_0.distcp"]})
    assert before_ns <= marker["time_ns"] <= time.time_ns()


def test_a_checkpoint_that_fails_is_not_sealed(tmp_path):
    flipped, short = write("torch", tmp_path / "a"), write("sharded", tmp_path / "b")
    poisoned = write("safetensors", tmp_path / "c", {"fc.weight": torch.full((4,), torch.nan)})
    flip(weights()["fc.weight"], flipped)
    cut(short / SHARD, -1)
    before = files_of(tmp_path)
    assert [seal(path).verdict for path in (flipped, short, poisoned)] == ["corrupt", "incomplete", "corrupt"]
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("algorithm", ["xxh3_128", "sha256"])
def test_sealing_again_does_not_bless_damage(sealed, algorithm):
    assert seal(sealed, algorithm=algorithm).ok
    flip(weights()["fc.weight"], sealed)
    assert seal(sealed).verdict == verify(sealed).verdict == "corrupt"
    assert seal(sealed, replace=True).ok and verify(sealed).verdict == "valid"


def test_a_shard_newer_than_the_manifest_is_read_again_and_not_condemned(sealed, tmp_path):
    copy = shutil.copytree(sealed, tmp_path / "copy")
    later_ns = (copy / MANIFEST).stat().st_mtime_ns + 10**12
    os.utime(copy / SHARD, ns=(later_ns, later_ns))
    assert verify(copy).verdict == "valid"
    assert verify(copy, quick=True).checked.checksummed_bytes == (copy / SHARD).stat().st_size
    flip(weights()["fc.weight"], copy)
    os.utime(copy / SHARD, ns=(later_ns, later_ns))
    assert only_problem(verify(copy, quick=True)).tensor == "fc.weight"


@pytest.mark.parametrize(
    ("damage", "verdict", "file"),
    [
        (lambda folder: (folder / "config.json").unlink(), "incomplete", "config.json"),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "toy" }'),
            "corrupt",
            "config.json",
        ),
        (lambda folder: (folder / MARKER).unlink(), "incomplete", MARKER),
        (lambda folder: (folder / MANIFEST).unlink(), "incomplete", MANIFEST),
        (lambda folder: cut(folder / MANIFEST, -2), "corrupt", MANIFEST),
        (lambda folder: cut(folder / MARKER, 20), "corrupt", MANIFEST),
    ],
)
def test_the_seal_covers_every_file_and_itself(sealed, damage, verdict, file):
    damage(sealed)
    assert (verify(sealed).verdict, only_problem(verify(sealed)).file) == (verdict, file)


def test_a_seal_that_was_cut_off_can_be_made_again(sealed):
    (sealed / MARKER).unlink()
    assert seal(sealed).ok and verify(sealed).verdict == "valid"


def test_weights_added_after_the_seal_are_not_vouched_for(sealed):
    (sealed / "README.md").write_text("notes")
    assert (verify(sealed).verdict, len(verify(sealed).warnings)) == ("valid", 1)
    write("safetensors", sealed)
    assert verify(sealed).verdict == "unverified"


def test_a_seal_from_a_later_release_is_refused_by_name(sealed):
    (sealed / MARKER).write_text('{"version": 2}')
    with pytest.raises(CheckpointError, match="later rankwatch"):
        verify(sealed)


def denpex_manifest(folder, prefix=""):
    entries = [
        {
            "path": prefix + file.name,
            "size_bytes": file.stat().st_size,
            "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        }
        for file in files_of(folder)
    ]
    return json.dumps({"version": "denpex.checkpoint.v1", "entries": entries, "metadata": {}}, indent=1)


@pytest.mark.parametrize(("prefix", "encoding"), [("", "utf-8"), ("./", "utf-8-sig"), (".\\", "utf-16")])
def test_a_manifest_in_denpex_s_form_is_read(tmp_path, prefix, encoding):
    folder, manifest = write("sharded", tmp_path), tmp_path / "manifest.json"
    manifest.write_text(denpex_manifest(folder, prefix), encoding, newline="\r\n")
    assert (
        verify(folder, manifest=manifest).verdict
        == verify(folder / SHARD, manifest=manifest).verdict
        == "valid"
    )
    flip(weights()["fc.weight"], folder)
    report = verify(folder, manifest=manifest)
    assert (report.verdict, only_problem(report).file) == ("corrupt", SHARD)


def test_a_manifest_cannot_reach_outside_the_checkpoint(tmp_path):
    folder, outside = write("sharded", tmp_path), write("sharded", tmp_path / "outside")
    (tmp_path / "manifest.json").write_text(denpex_manifest(outside, "../outside/model/"))
    report = verify(folder, manifest=tmp_path / "manifest.json")
    assert (report.verdict, report.checked.checksummed_bytes) == ("incomplete", 0)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": "other"}', '{"version": "denpex.checkpoint.v1", "entries": []}']
)
def test_a_file_that_is_no_manifest_is_an_error(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"manifest\.json"):
        verify(write("sharded", tmp_path), manifest=tmp_path / "manifest.json")


@pytest.mark.parametrize("notes", ["longer notes", "NOTES", None])
def test_leftovers_and_edited_notes_are_named_and_spoil_nothing(tmp_path, notes):
    write("torch", tmp_path)
    readme = tmp_path / "README.md"
    readme.write_text("notes")
    assert seal(tmp_path).ok
    readme.write_text(notes) if notes else readme.unlink()
    for name in ("._model.pt", ".DS_Store", "README.md~"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7" + bytes(100))
    report = verify(tmp_path)
    assert report.verdict == "valid"
    assert ["._model.pt" in report.warnings[0].message, report.warnings[1].file] == [True, "README.md"]


def test_a_leftover_that_a_manifest_lists_may_change(tmp_path):
    folder = write("sharded", tmp_path)
    (folder / ".DS_Store").write_bytes(b"one")
    (tmp_path / "manifest.json").write_text(denpex_manifest(folder))
    (folder / ".DS_Store").write_bytes(b"other")
    assert verify(folder, manifest=tmp_path / "manifest.json").verdict == "valid"
