"""Checkpoints that Megatron-Core, DeepSpeed, Trainer and Orbax themselves wrote."""

from pathlib import Path

import pytest

from frameworks.torch_frameworks import PYTHON
from rankwatch.checkpoint import compare, latest, verify
from rig import REPO, run_job
from rig.checkpoint_samples import cut, only_problem

pytestmark = pytest.mark.frameworks

SCRIPTS = Path(__file__).with_name("scripts")
UNWATCHED = {"RANKWATCH": None, "DS_ACCELERATOR": "cpu"}


def assert_good(path, format_name, verdict):
    report = verify(path)
    assert (report.format, report.verdict, report.warnings) == (format_name, verdict, []), report


def test_megatron_s_own_shards_compare_as_identical(tmp_path):
    layouts = ["111", "211", "121", "112"]
    run_job(
        tmp_path,
        SCRIPTS / "save_megatron.py",
        tmp_path,
        *layouts,
        ranks=2,
        env=UNWATCHED,
        warm=(PYTHON, "megatron.core.models.gpt"),
    )
    for path in (tmp_path / layout / form for layout in layouts for form in ("ranks", "dist")):
        assert_good(path, "megatron", "valid")
        comparison = compare(tmp_path / "111/ranks", path)
        assert comparison.identical, (path, comparison)
        assert "decoder.layers.1.mlp.experts.local_experts.3.linear_fc1.weight" in {
            row.name for row in comparison.tensors
        }
    (tmp_path / "211/dist/metadata.json").unlink()
    assert verify(tmp_path / "211/dist").verdict == "incomplete"


def test_deepspeed_s_stages_compare_as_identical(tmp_path):
    run_job(tmp_path, SCRIPTS / "save_deepspeed.py", ranks=2, env=UNWATCHED, warm=(PYTHON, "deepspeed"))
    for stage in (0, 2, 3):
        assert_good(tmp_path / f"stage_{stage}", "deepspeed", "valid")
        assert compare(tmp_path / "plain.pt", tmp_path / f"stage_{stage}").identical
    for stage in (2, 3):
        next(tmp_path.glob(f"stage_{stage}/*/zero_pp_rank_1_*optim_states.pt")).unlink()
        report = verify(tmp_path / f"stage_{stage}")
        assert "rank 1 of 2" in only_problem(report).message and report.weights_load == (stage == 2)


def test_trainer_s_folders(tmp_path):
    run_job(tmp_path, SCRIPTS / "save_trainer.py", env=UNWATCHED, warm=(PYTHON, "transformers.trainer"))
    newest = tmp_path / "full/checkpoint-2"
    for folder in (newest, tmp_path / "sharded"):
        assert_good(folder, "huggingface", "unverified")
    assert compare(newest, tmp_path / "sharded").identical
    assert compare(newest, tmp_path / "full/checkpoint-1").differs
    weights_only = verify(tmp_path / "weights_only/checkpoint-2")
    assert (weights_only.ok, weights_only.can_resume) == (True, False)
    (newest / "trainer_state.json").unlink()
    assert latest(tmp_path / "full").step == 1


def test_orbax_s_forms(tmp_path):
    run_job(tmp_path, SCRIPTS / "save_orbax.py", env=UNWATCHED, python=str(REPO / ".venvs/jax/bin/python"))
    for name in ("steps/10", "plain", "zarr3"):
        assert_good(tmp_path / name, "orbax", "unverified")
        assert compare(tmp_path / name, tmp_path / "model.safetensors").identical
    assert latest(tmp_path / "steps").step == 10
    cut(max(tmp_path.glob("steps/10/default/ocdbt.*/d/*"), key=lambda file: file.stat().st_size), 100)
    assert latest(tmp_path / "steps").step == 9
    (tmp_path / "plain/params.kernel/0.0").unlink()
    assert (verify(tmp_path / "plain").verdict, only_problem(verify(tmp_path / "plain")).tensor) == (
        "incomplete",
        "params.kernel",
    )
