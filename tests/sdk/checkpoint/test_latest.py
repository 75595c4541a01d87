"""Choosing the newest checkpoint that can be resumed."""

import os

import pytest
import torch

from rankwatch.checkpoint import CheckpointError, latest
from rig.checkpoint_samples import cut, flip, weights, write


@pytest.mark.parametrize(
    "names",
    [
        ["step_9.pt", "step_10.pt", "step_100.pt"],
        ["epoch=9-step=90.ckpt", "epoch=0-step=100.ckpt"],
        ["gpt2-fp16-epoch2-loss9.75.pth", "gpt2-fp16-epoch10-loss0.25.pth"],
        ["best.pt", "model_9.pt", "model_10.pt"],
        ["checkpoint-900/model.pt", "checkpoint-1000/model.pt"],
        ["9/model.pt", "10/model.pt"],
    ],
    ids=str,
)
def test_steps_are_put_in_order_as_numbers_whatever_the_times(tmp_path, names):
    for age, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(weights(), tmp_path / name)
        os.utime(tmp_path / name.split("/")[0], (1000 - age, 1000 - age))
    assert latest(tmp_path).path == str(tmp_path / names[-1].split("/")[0])


def test_a_step_inside_the_file_counts_where_its_name_has_none(tmp_path):
    for name, step in (("last.ckpt", 30), ("best.ckpt", 10), ("step=20.ckpt", 20)):
        torch.save({"state_dict": weights(), "global_step": step}, tmp_path / name)
    assert (latest(tmp_path).path, latest(tmp_path).step) == (str(tmp_path / "last.ckpt"), 30)


def test_each_newer_one_is_passed_over_with_its_reason(tmp_path):
    paths = {step: write("torch", tmp_path / f"step_{step}") for step in (1, 2, 3, 4)}
    write("torch", tmp_path / "step_5.tmp")
    (tmp_path / "step_6").mkdir()
    cut(paths[4], 100)
    flip(weights()["fc.weight"], paths[3])
    found = latest(tmp_path, reject=lambda path: "not wanted" if path.endswith("2") else None)
    assert (found.path, found.verdict) == (str(tmp_path / "step_1"), "valid")
    reasons = [reason.split(":")[0] for reason in found.passed_over.values()]
    assert reasons == ["incomplete", "it has a temporary name", "incomplete", "corrupt", "not wanted"]


def test_logs_and_other_files_are_not_checkpoints(tmp_path):
    (tmp_path / "run_2031").mkdir()
    (tmp_path / "run_2031" / "plot.png").write_bytes(b"\x89PNG")
    (tmp_path / "events.out.tfevents.99").write_bytes(b"\x01")
    torch.save({"exp_avg": torch.ones(3)}, tmp_path / "optimizer_50.pt")
    assert (latest(tmp_path).path, latest(tmp_path).passed_over) == (None, {})
    torch.save(weights(), tmp_path / "model_50.pt")
    assert latest(tmp_path).path == str(tmp_path / "model_50.pt")


def test_a_parent_that_is_no_folder_is_an_error(tmp_path):
    for path in (tmp_path / "absent", write("torch", tmp_path)):
        with pytest.raises(CheckpointError, match="folder"):
            latest(path)
