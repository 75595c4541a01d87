"""Folders whose files must agree: Hugging Face, Trainer, torch.distributed.checkpoint, DeepSpeed, Orbax."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorstore
import torch
from safetensors.torch import load_file, save_file

from rankwatch.checkpoint import compare, latest, verify
from rig.checkpoint_samples import (
    cut,
    files_of,
    only_problem,
    overwrite,
    save_dcp,
    save_sharded,
    weights,
    write,
)

SECOND, THIRD = "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


def test_a_missing_shard_names_its_tensors(tmp_path):
    save_sharded(weights(), tmp_path)
    (tmp_path / THIRD).unlink()
    report = verify(tmp_path)
    assert (report.verdict, report.format, only_problem(report).file) == ("incomplete", "huggingface", THIRD)
    assert "fc.weight, head.weight" in only_problem(report).message


def test_a_tensor_dropped_from_a_shard_or_from_the_index_is_missing(tmp_path):
    shard, index = write("sharded", tmp_path / "a"), write("sharded", tmp_path / "b")
    save_file({"fc.weight": load_file(shard / THIRD)["fc.weight"].clone()}, shard / THIRD)
    listing = json.loads((index / INDEX).read_text())
    del listing["weight_map"]["head.weight"]
    (index / INDEX).write_text(json.dumps(listing))
    for report in (verify(shard), verify(index)):
        assert report.verdict == "incomplete"
        assert (only_problem(report).file, only_problem(report).tensor) == (THIRD, "head.weight")


def test_a_stray_shard_is_only_a_warning(tmp_path):
    save_sharded(weights(), tmp_path)
    save_file(weights(1), tmp_path / "model-00001-of-00002.safetensors")
    report = verify(tmp_path)
    assert (report.ok, [warning.file for warning in report.warnings]) == (
        True,
        ["model-00001-of-00002.safetensors"],
    )


def test_an_old_index_beside_new_shards_is_incomplete(tmp_path):
    save_sharded(weights(), tmp_path)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text().replace("of-00003", "of-00004"))
    report = verify(tmp_path)
    assert (report.verdict, len(report.problems), len(report.warnings)) == ("incomplete", 3, 3)


def test_an_old_index_beside_one_whole_file_is_a_warning(tmp_path):
    save_sharded(weights(), tmp_path)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    save_file(weights(), tmp_path / "model.safetensors")
    report = verify(tmp_path)
    assert (report.ok, [warning.file for warning in report.warnings]) == (True, [INDEX])


@pytest.mark.parametrize(
    "damage", [lambda index: index.unlink(), lambda index: cut(index, 30), lambda index: cut(index, 0)]
)
def test_shards_without_a_whole_index_are_incomplete(tmp_path, damage):
    save_sharded(weights(), tmp_path)
    damage(tmp_path / INDEX)
    report = verify(tmp_path)
    assert (report.verdict, only_problem(report).file) == ("incomplete", INDEX)


def test_links_into_a_hub_cache_are_followed(tmp_path):
    save_sharded(weights(), tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for blob in list((tmp_path / "blobs").iterdir()):
        (snapshot / blob.name).symlink_to(
            os.path.relpath(blob.rename(blob.with_name(blob.name.encode().hex())), snapshot)
        )
    (snapshot / "loop").symlink_to(".")
    assert verify(snapshot).ok
    (snapshot / SECOND).resolve().unlink()
    report = verify(snapshot)
    assert (report.verdict, {problem.file for problem in report.problems}) == ("incomplete", {SECOND})


def trainer_folder(folder, step, **arguments):
    folder.mkdir(parents=True)
    save_file(weights(), folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "best_metric": float("nan")}))
    torch.save(argparse.Namespace(**arguments), folder / "training_args.bin")
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "optimizer.pt")
    return folder


@pytest.mark.parametrize("lost", ["optimizer.pt", "trainer_state.json"])
def test_a_trainer_folder_needs_its_state_to_resume(tmp_path, lost):
    older, newer = (
        trainer_folder(tmp_path / "checkpoint-5", 5),
        trainer_folder(tmp_path / "checkpoint-10", 10),
    )
    assert verify(newer).can_resume
    (newer / lost).unlink()
    report = verify(newer)
    assert (report.verdict, only_problem(report).file, report.weights_load) == ("incomplete", lost, True)
    assert latest(tmp_path).path == str(older)


def test_weights_saved_alone_on_purpose_are_good_but_do_not_resume(tmp_path):
    published = trainer_folder(tmp_path / "published", 5)
    periodic = trainer_folder(tmp_path / "checkpoint-5", 5, save_only_model=True)
    for folder in (published, periodic):
        (folder / "optimizer.pt").unlink()
        assert (verify(folder).verdict, verify(folder).can_resume) == ("unverified", False)
    found = latest(tmp_path)
    assert found.path == str(periodic) and "weights only" in found.warnings[0]


@pytest.mark.parametrize(
    ("damage", "file", "words"),
    [
        (lambda folder: (folder / ".metadata").unlink(), ".metadata", "did not finish"),
        (lambda folder: cut(folder / ".metadata", 200), ".metadata", "truncated"),
        (lambda folder: cut(folder / "__0_1.distcp", 0), "__0_1.distcp", "empty"),
        (lambda folder: cut(folder / "__0_1.distcp", -1), "__0_1.distcp", "it lacks 1 byte of 1 tensor"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp", "missing"),
    ],
)
def test_a_partial_distributed_save_gives_way_to_the_one_before(tmp_path, damage, file, words):
    for step in (10, 20):
        save_dcp({"model": weights(step), "step": step}, tmp_path / f"step_{step}", thread_count=2)
    damage(tmp_path / "step_20")
    for quick in (True, False):
        report = verify(tmp_path / "step_20", quick=quick)
        assert (report.verdict, report.format, only_problem(report).file) == ("incomplete", "dcp", file)
        assert words in only_problem(report).message
        found = latest(tmp_path, quick=quick)
        assert (found.path, found.step) == (str(tmp_path / "step_10"), 10)
        assert list(found.passed_over) == [str(tmp_path / "step_20")]


def test_a_shard_from_another_model_is_corrupt(tmp_path):
    ours = write("dcp", tmp_path / "a", {"w": torch.ones(4, 8)})
    theirs = write("dcp", tmp_path / "b", {"w": torch.ones(8, 4)})
    shutil.copy(theirs / "__0_0.distcp", ours)
    assert (verify(ours).verdict, only_problem(verify(ours)).tensor) == ("corrupt", "w")


WRITER = """
import shutil, sys
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb", buffering=0) as shard:
    shard.write(source.read(9000))
    print("paused", flush=True)
    input()
"""


def test_a_paused_writer_is_in_progress_and_a_killed_one_leaves_it_incomplete(tmp_path):
    save_dcp(weights(), tmp_path / "step_10")
    (tmp_path / "step_20").mkdir()
    command = [
        sys.executable,
        "-S",
        "-c",
        WRITER,
        tmp_path / "step_10/__0_0.distcp",
        tmp_path / "step_20/__0_0.distcp",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (tmp_path / "latest").symlink_to("step_20")
        report = verify(tmp_path / "latest")
        assert report.verdict == "in_progress" and f"process {writer.pid}" in report.problems[0].message
        found = latest(tmp_path)
        assert (found.path, found.tracker_selects) == (str(tmp_path / "step_10"), str(tmp_path / "step_20"))
        writer.send_signal(signal.SIGKILL)
    assert verify(tmp_path / "latest").verdict == "incomplete"


def zero_tree(root, tag="global_step20", ranks=4, prefix=""):
    folder = root / tag
    folder.mkdir(parents=True)
    state = {
        "module": weights(),
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": 2}},
    }
    torch.save(state, folder / "mp_rank_00_model_states.pt")
    for rank in range(ranks):
        state = {
            "zero_stage": 2,
            "partition_count": [ranks],
            "single_partition_of_fp32_groups": [torch.ones(8)],
        }
        torch.save(
            {"optimizer_state_dict": state},
            folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )
    (root / "latest").write_text(tag)
    return folder


@pytest.mark.parametrize("prefix", ["", "bf16_"])
@pytest.mark.parametrize(
    ("lost", "words"), [([1], "rank 1 of 4"), ([3], "rank 3 of 4"), ([2, 3], "ranks 2, 3 of 4")]
)
def test_deepspeed_ranks_that_are_missing_are_named(tmp_path, prefix, lost, words):
    older, folder = zero_tree(tmp_path, "global_step10"), zero_tree(tmp_path, prefix=prefix)
    assert (verify(tmp_path).verdict, verify(tmp_path).format, verify(tmp_path).step) == (
        "valid",
        "deepspeed",
        20,
    )
    for rank in lost:
        (folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").unlink()
    report = verify(tmp_path)
    assert (report.verdict, report.weights_load, report.can_resume) == ("incomplete", True, False)
    assert only_problem(report).file.startswith(f"{prefix}zero_pp_rank_{lost[0]}_")
    assert words in only_problem(report).message
    assert latest(tmp_path).path == str(older)
    on_this_node = verify(tmp_path, node_local=True)
    assert on_this_node.ok and words in on_this_node.warnings[-1].message


def test_deepspeed_without_any_optimizer_shard_cannot_resume(tmp_path):
    for shard in zero_tree(tmp_path).glob("zero_*"):
        shard.unlink()
    assert verify(tmp_path, node_local=True).verdict == "incomplete"


def test_deepspeed_shards_of_a_larger_job_are_pointed_out(tmp_path):
    folder = zero_tree(tmp_path, ranks=2)
    extra = "zero_pp_rank_2_mp_rank_00_optim_states.pt"
    shutil.copy(zero_tree(tmp_path / "other") / extra, folder)
    report = verify(folder)
    assert (report.ok, [warning.file for warning in report.warnings]) == (True, [extra])


@pytest.mark.parametrize(
    ("tag", "words"), [(None, "it is missing"), ("global_step30", "does not exist"), ("", "empty")]
)
def test_a_deepspeed_tag_that_selects_nothing_is_incomplete(tmp_path, tag, words):
    folder = zero_tree(tmp_path)
    (tmp_path / "latest").unlink() if tag is None else (tmp_path / "latest").write_text(tag)
    report = verify(tmp_path)
    assert (report.verdict, only_problem(report).file) == ("incomplete", "latest")
    assert words in only_problem(report).message and str(folder) in report.warnings[0].message
    found = latest(tmp_path)
    assert found.path == str(folder) and words in found.warnings[0]


def orbax_tree(folder, arrays=None, marker=True):
    """Orbax's metadata around arrays that tensorstore writes, as it does for Orbax."""
    arrays = arrays or {name: tensor.numpy() for name, tensor in weights().items()}
    item = folder / "default"
    for name, array in arrays.items():
        store = {"driver": "ocdbt", "base": f"file://{item}"}
        spec = {"driver": "zarr", "kvstore": store, "path": name, "metadata": {"compressor": {"id": "zstd"}}}
        tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(
            array
        ).result()
    leaves = {
        name: {
            "key_metadata": [{"key": key} for key in name.split(".")],
            "value_metadata": {"value_type": "np.ndarray"},
        }
        for name in arrays
    }
    (item / "_METADATA").write_text(json.dumps({"tree_metadata": leaves, "use_ocdbt": True}))
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": {"default": "handler"}}))
    if marker:
        (folder / "commit_success.txt").write_text("done")
    return folder


@pytest.mark.parametrize("marker", [True, False])
def test_only_orbax_s_temporary_suffix_means_unfinished(tmp_path, marker):
    done = orbax_tree(tmp_path / "10", marker=marker)
    unfinished = shutil.copytree(done, tmp_path / "20.orbax-checkpoint-tmp-17")
    before = files_of(tmp_path)
    assert (verify(done).verdict, verify(done).format, verify(done).warnings) == ("unverified", "orbax", [])
    assert verify(unfinished).verdict == "incomplete"
    found = latest(tmp_path)
    assert (found.path, list(found.passed_over)) == (str(done), [str(unfinished)])
    assert files_of(tmp_path) == before


def test_orbax_arrays_are_read(tmp_path):
    folder = orbax_tree(tmp_path / "10")
    assert compare(folder, write("torch", tmp_path)).identical
    largest = max((folder / "default/d").iterdir(), key=lambda file: file.stat().st_size)
    cut(largest, 1000)
    assert not verify(folder).ok and "fc.weight" in {problem.tensor for problem in verify(folder).problems}
    overwrite(folder / "default/manifest.ocdbt", 30, b"??")
    assert (verify(folder).verdict, only_problem(verify(folder)).file) == (
        "corrupt",
        "default/manifest.ocdbt",
    )

    report = verify(orbax_tree(tmp_path / "20", {"params.kernel": np.array([1, np.nan], np.float32)}))
    assert (report.verdict, only_problem(report).tensor) == ("corrupt", "params.kernel")
