"""Single files: good ones pass, and each kind of damage gets its verdict and names its tensor."""

import argparse
import collections
import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwatch.checkpoint import CheckpointError, compare, seal, verify
from rig.checkpoint_samples import (
    WITH_CHECKSUMS,
    WRITERS,
    cut,
    flip,
    only_problem,
    overwrite,
    place_of,
    weights,
    write,
)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_good_checkpoint_is_valid_only_where_it_has_checksums(tmp_path, kind):
    report = verify(write(kind, tmp_path))
    assert report.verdict == ("valid" if kind in WITH_CHECKSUMS else "unverified")
    assert (report.problems, report.warnings, report.checked.tensors) == ([], [], 4)
    assert report.can_resume and report.weights_load


@pytest.mark.parametrize("kind", WRITERS)
def test_quick_reads_no_content_and_claims_nothing_about_it(tmp_path, kind):
    path = write(kind, tmp_path)
    flip(weights()["fc.weight"], path)
    report = verify(path, quick=True)
    assert (report.verdict, report.checked.bytes) == ("unverified", 0)


@pytest.mark.parametrize("kind", ["torch", "legacy torch", "safetensors"])
@pytest.mark.parametrize("size_bytes", [0, 3, 40, 20_000, -1])
def test_a_truncated_file_is_incomplete(tmp_path, kind, size_bytes):
    path = write(kind, tmp_path)
    cut(path, size_bytes)
    for quick in (False, True):
        report = verify(path, quick=quick)
        assert (report.verdict, only_problem(report).file) == ("incomplete", path.name)
        assert ("truncated" if size_bytes else "empty") in only_problem(report).message
        assert not report.weights_load


def test_truncated_safetensors_name_the_missing_bytes_and_tensors(tmp_path):
    path = write("safetensors", tmp_path)
    cut(path, -(64 * 64 * 4 + 100))
    problem = only_problem(verify(path))
    assert problem.message == "truncated: 16,484 bytes missing, from 2 tensors: stem.bias, stem.weight"
    assert problem.tensor == "stem.bias"


def rewrite_header(path, change):
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[8 + length :])


def shift(header, name, by):
    header[name]["data_offsets"] = [offset + by for offset in header[name]["data_offsets"]]


@pytest.mark.parametrize(
    ("damage", "tensor", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes() + b"extra"), None, "5 trailing bytes"),
        (lambda path: overwrite(path, 0, struct.pack("<Q", 2**63)), None, "header claims"),
        (lambda path: overwrite(path, 0, b"\xff" * 8), None, "header claims"),
        (lambda path: overwrite(path, 30, b"\xff"), None, "not valid"),
        (
            lambda path: rewrite_header(path, lambda h: shift(h, "head.weight", -4)),
            "head.weight",
            "overlaps fc.weight",
        ),
        (
            lambda path: rewrite_header(path, lambda h: h["fc.weight"].update(shape=[2**40, 2**40])),
            "fc.weight",
            "do not fit",
        ),
        (lambda path: rewrite_header(path, lambda h: h.pop("head.weight")), "stem.bias", "gap"),
    ],
)
def test_a_safetensors_header_that_lies_is_corrupt(tmp_path, damage, tensor, words):
    path = write("safetensors", tmp_path)
    damage(path)
    with pytest.raises(Exception, match="header"):
        load_file(path)
    report = verify(path)
    assert report.verdict == "corrupt"
    assert words in only_problem(report).message
    assert tensor in (None, only_problem(report).tensor)


def zero_a_page(tensor, path):
    file, offset = place_of(tensor, path)
    overwrite(file, offset + -offset % 4096 + 4096, bytes(4096))
    return file


@pytest.mark.parametrize("damage", [flip, zero_a_page])
@pytest.mark.parametrize("kind", WRITERS)
def test_silent_damage_is_found_by_any_checksum_and_is_never_called_valid(tmp_path, kind, damage):
    bare, sealed = write(kind, tmp_path / "bare"), write(kind, tmp_path / "sealed")
    assert seal(sealed).ok
    file = damage(weights()["fc.weight"], bare)
    damage(weights()["fc.weight"], sealed)

    for report in [verify(sealed)] + [verify(bare)] * (kind in WITH_CHECKSUMS):
        assert report.verdict == "corrupt"
        assert (only_problem(report).file, only_problem(report).tensor) == (file.name, "fc.weight")
    if kind not in WITH_CHECKSUMS:
        report = verify(bare)
        assert report.verdict == "unverified"
        suspects = [warning.tensor for warning in report.warnings if warning.message.startswith("suspect")]
        assert suspects == (["fc.weight"] if damage is zero_a_page else [])


def test_torch_itself_loads_a_flipped_bit(tmp_path):
    path = write("torch", tmp_path)
    flip(weights()["fc.weight"], path)
    assert not torch.equal(torch.load(path)["fc.weight"], weights()["fc.weight"])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_zero_bias_and_a_fresh_lora_matrix_are_not_suspect(tmp_path, kind):
    state = {**weights(), "fc.bias": torch.zeros(4096), "fc.lora_B.weight": torch.zeros(512, 16)}
    report = verify(write(kind, tmp_path, state))
    assert (report.ok, report.warnings) == (True, [])


@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2, torch.complex64]
)
def test_a_non_finite_weight_is_corrupt(tmp_path, dtype, value):
    limit = 1.0 if dtype.is_complex else torch.finfo(dtype).max
    extremes = torch.tensor([limit, -limit, -0.0], dtype=torch.float64).to(dtype)
    state = {"fine.weight": extremes, "bad.weight": torch.tensor([1, 2, value, 4]).to(dtype)}
    for kind in ("torch", "safetensors"):
        report = verify(write(kind, tmp_path, state))
        assert (report.verdict, only_problem(report).tensor) == ("corrupt", "bad.weight")


def test_values_that_are_infinite_by_design_do_not_count(tmp_path):
    padded = torch.full((100,), float("nan"))
    padded[:50] = 1
    state = {
        "state_dict": {
            **weights(),
            "attn.causal": torch.full((8, 8), -torch.inf).triu(1),
            "view": padded[:50],
        },
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(torch.inf)}},
        "best_loss": torch.tensor(torch.nan),
        "val_acc": torch.tensor(torch.nan),
    }
    report = verify(write("torch", tmp_path, state))
    assert report.verdict == "valid"
    assert {warning.tensor for warning in report.warnings} == {
        "state_dict.attn.causal",
        "callbacks.ModelCheckpoint.kth_value",
        "best_loss",
        "val_acc",
    }


def test_non_finite_optimizer_state_still_leaves_the_weights(tmp_path):
    state = {"model": weights(), "optimizer": {"state": {0: {"exp_avg": torch.full((3,), torch.nan)}}}}
    report = verify(write("torch", tmp_path, state))
    assert (report.verdict, report.weights_load, report.can_resume) == ("corrupt", True, False)


class Subclass(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_whatever_torch_can_save_is_read(tmp_path, protocol, zipped):
    base = torch.arange(24.0).reshape(2, 3, 4)
    loop = {"tensor": base[1, 1:]}
    loop["again"] = loop
    state = {
        "whole": torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
        "views": [base, base.permute(2, 0, 1), base[0, 0, 0], base[:0], torch.ones(1).expand(5, 5)],
        "kinds": Pair(base.to_sparse(), torch.quantize_per_tensor(base, 0.1, 0, torch.qint8)),
        "others": (
            base.as_subclass(Subclass),
            torch.empty(3, device="meta"),
            base.bool(),
            base.to(torch.complex128),
        ),
        (1, ("odd", "key")): {frozenset([1]), 2},
        "plain": [np.arange(3), argparse.Namespace(lr=0.1), b"bytes", 10**30, range(3), torch.float16, loop],
        "global_step": 12,
    }
    path = tmp_path / "all.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    report = verify(path)
    assert (report.ok, report.warnings, report.step) == (True, [], 12)
    names = {row.name for row in compare(path, path).tensors}
    assert {"whole.0.weight", "whole.1.running_mean", "views.1", "others.0", "plain.6.tensor"} <= names


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_a_recompressed_archive_are_valid(tmp_path):
    torch.jit.trace(torch.nn.Linear(4, 4), torch.ones(4)).save(tmp_path / "script.pt")
    assert verify(tmp_path / "script.pt").verdict == "valid"

    state = {"big.weight": torch.randn(700, 1000), **weights()}
    original, packed = write("torch", tmp_path, state), tmp_path / "packed.pt"
    with (
        zipfile.ZipFile(original) as source,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert verify(packed).verdict == "valid"
    assert compare(original, packed).identical
    overwrite(packed, 500_000, b"damage")
    assert only_problem(verify(packed)).tensor == "big.weight"


def test_a_record_that_is_missing_from_the_archive_names_its_tensor(tmp_path):
    original, lacking = write("torch", tmp_path), tmp_path / "lacking.pt"
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(lacking, "w") as target:
        for name in source.namelist():
            if not name.endswith("data/2"):
                target.writestr(name, source.read(name))
    report = verify(lacking)
    assert (report.verdict, only_problem(report).tensor) == ("incomplete", "fc.weight")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["torch", "legacy torch", "dcp"])
def test_no_pickle_is_executed(tmp_path, kind):
    witness = tmp_path / "executed"
    path = write(kind, tmp_path, {**weights(), "extra": MakesAFolder(witness)})
    assert verify(path).ok and seal(path).ok and compare(path, path).identical
    assert not witness.exists()
    pickle.loads(pickle.dumps(MakesAFolder(witness)))
    assert witness.exists()


@pytest.mark.parametrize(
    ("kind", "found"), [("torch", "torch"), ("legacy torch", "torch"), ("safetensors", "safetensors")]
)
@pytest.mark.parametrize("name", ["weights", "WEIGHTS.BIN", "last.ckpt", "x.safetensors"])
def test_a_file_is_identified_by_its_content(tmp_path, kind, found, name):
    report = verify(write(kind, tmp_path).rename(tmp_path / name))
    assert (report.ok, report.format, report.checked.tensors) == (True, found, 4)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "last.ckpt", "MODEL.PT"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html><title>403</title>", "HTML"),
        (b"\n<html><body>Bad gateway</body></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS"),
        (bytes(5000), "zeros"),
        (np.random.default_rng(0).bytes(5000), "unknown kind"),
    ],
    ids=["page", "page after a line end", "pointer", "zeros", "noise"],
)
def test_something_else_under_the_name_of_weights_is_corrupt(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    report = verify(tmp_path / name)
    assert report.verdict == "corrupt" and words in only_problem(report).message


def test_a_save_without_weights_is_incomplete(tmp_path):
    torch.save({"step": 3, "model": {}}, tmp_path / "a.pt")
    save_file({}, tmp_path / "b.safetensors")
    (tmp_path / "config only").mkdir()
    (tmp_path / "config only" / "config.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    assert {verify(path).verdict for path in tmp_path.iterdir()} == {"incomplete"}


def test_other_formats_are_checked_as_files(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07" + bytes(100))
    (tmp_path / "arrays.pt").write_bytes(pickle.dumps({"w": np.ones(4)}))
    assert (verify(tmp_path).verdict, verify(tmp_path).format) == ("unverified", "files")
    np.savez(tmp_path / "model.npz", w=np.ones(100))
    assert verify(tmp_path / "model.npz").verdict == "valid"
    flip(torch.ones(100, dtype=torch.float64), tmp_path / "model.npz")
    assert verify(tmp_path / "model.npz").verdict == "corrupt"


def test_a_file_that_is_open_for_writing_is_in_progress(tmp_path):
    buffer = io.BytesIO()
    torch.save(weights(), buffer)
    with open(tmp_path / "model.pt", "wb", buffering=0) as file, open(tmp_path / "train.log", "w"):
        file.write(buffer.getvalue()[:5000])
        assert verify(tmp_path / "model.pt").verdict == verify(tmp_path).verdict == "in_progress"
        file.write(buffer.getvalue()[5000:])
        file.close()
        assert verify(tmp_path).verdict == "valid"


def test_a_file_that_changes_while_it_is_read_is_in_progress(tmp_path):
    path = write("torch", tmp_path)
    assert verify(path, progress=lambda *_: cut(path, 2000)).verdict == "in_progress"


def test_progress_counts_up_to_the_whole(tmp_path):
    seen = []
    report = verify(write("sharded", tmp_path), progress=lambda *counts: seen.append(counts))
    assert seen == sorted(seen) and seen[-1] == (report.checked.bytes, report.checked.bytes)


def test_a_path_that_does_not_exist_is_an_error_and_no_verdict(tmp_path):
    with pytest.raises(CheckpointError, match="no such file or folder"):
        verify(tmp_path / "absent")
