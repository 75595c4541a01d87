"""Choosing the newest checkpoint that can be resumed."""

import os

import pytest
import torch

from rankwatch.checkpoint import CheckpointError, latest
from rig import run_job
from rig.checkpoint_samples import cut, flip, weights, write

OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize(
    "names",
    [
        ["step_9.pt", "step_10.pt", "step_100.pt"],
        ["epoch=9-step=90.ckpt", "epoch=0-step=100.ckpt"],
        ["gpt2-fp16-epoch2-loss9.75.pth", "gpt2-fp16-epoch10-loss0.25.pth"],
        ["best.pt", "model_9.pt", "model_10.pt"],
        ["checkpoint-900/model.pt", "checkpoint-1000/model.pt"],
        ["9/model.pt", "10/model.pt"],
        ["model_20241231_231059.pt", "model_20250101_011002.pt"],
        ["2024-12-31T23-10/model.pt", "2025-01-01T01-10/model.pt"],
        ["epoch_0_step_1000.pt", "epoch_1_step_500.pt"],
        ["step_500k.pt", "step_1M.pt", "step_1.5M.pt"],
        ["llama7b_900k.pt", "llama7b_2M.pt"],
        ["net9.pt", "net10.pt"],
        ["tokens_900M.pt", "tokens_1.5B.pt", "tokens_1T.pt"],
        ["model_12-31-2024.pt", "model_01-01-2025.pt"],
        ["stage1_step_5000.pt", "stage2_step_100.pt"],
        ["epoch_9.25.pt", "epoch_9.5.pt"],
        ["temp_0.7_step_1.pt", "temp_0.7_step_2.pt"],
        ["step_100.pt", "step_200.pkl"],
        ["step_100.pt", "step_200"],
        ["optimized_100.pt", "optimized_200.pt"],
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


def test_an_order_that_nothing_tells_is_a_warning(tmp_path):
    for name in ("Dec31_23-10.pt", "Jan01_01-10.pt"):
        torch.save(weights(), tmp_path / name)
        os.utime(tmp_path / name, (1000, 1000))
    assert "neither their names nor their times" in latest(tmp_path).warnings[0]


def test_a_save_without_the_marker_of_its_siblings_is_passed_over(tmp_path):
    for step in (1, 2):
        write("torch", tmp_path / f"step_{step}")
    (tmp_path / "step_1" / "_SUCCESS").touch()
    assert latest(tmp_path).path == str(tmp_path / "step_1")


def save_all(folder, states):
    """A minute apart, in the order given."""
    for at, (name, state) in enumerate(states.items()):
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save(state, folder / name)
        os.utime(folder / name, (1000 + 60 * at,) * 2)
    found = latest(folder)
    return os.path.basename(found.path), found


@pytest.mark.parametrize(
    ("steps", "chosen", "words"),
    [
        ({"step_1.pt": None, "step_2.pt": None}, "step_2.pt", None),
        ({"step_2.pt": None, "step_1.pt": None}, "step_2.pt", "written later"),
        ({"step_1.pt": 900, "step_2.pt": 2}, "step_1.pt", "its name"),
        ({"m_20240101.pt": 900, "m_20250101.pt": 2}, "m_20250101.pt", "its content"),
        ({"m_12-31-2024.pt": None, "m_01-01-2025.pt": None}, "m_01-01-2025.pt", None),
        ({"m_31-01-2025.pt": None, "m_01-02-2025.pt": None}, "m_01-02-2025.pt", "its name"),
        ({"epoch_0_step_9.pt": None, "epoch_1_step_5.pt": None}, "epoch_1_step_5.pt", None),
    ],
)
def test_content_names_and_times_that_disagree_are_said_to(tmp_path, steps, chosen, words):
    name, found = save_all(
        tmp_path, {name: {"m": weights(), "global_step": at} for name, at in steps.items()}
    )
    assert name == chosen
    assert [words in warning for warning in found.warnings] == ([True] if words else [])


@pytest.mark.parametrize("form", ["step_{step}/{part}.pt", "{part}_{step}.pt"])
@pytest.mark.parametrize("lost", ["optimizer", "scheduler"])
def test_a_save_that_lacks_what_the_earlier_ones_have_is_passed_over(tmp_path, form, lost):
    parts = {"model": weights(), "optimizer": OPTIMIZER, "scheduler": {"last_epoch": 3}}
    states = {form.format(step=step, part=part): parts[part] for step in (100, 200) for part in parts}
    name, found = save_all(tmp_path, states)
    assert name in ("step_200", "model_200.pt") and not found.warnings
    file = tmp_path / form.format(step=200, part=lost)
    cut(file, 100)
    assert latest(tmp_path).path.endswith(name.replace("200", "100"))
    file.unlink()
    found = latest(tmp_path)
    assert found.path.endswith(name.replace("200", "100")) and lost in found.warnings[0]


def test_a_missing_rank_s_file_is_seen(tmp_path):
    names = ["step_10_rank0.pt", "step_10_rank1.pt", "step_20_rank0.pt"]
    name, found = save_all(tmp_path, dict.fromkeys(names, weights()))
    assert name == names[0] and "rank1" in found.warnings[0]


def test_a_missing_second_model_is_seen(tmp_path):
    names = ["D_1.pt", "G_1.pt", "D_2.pt", "G_2.pt", "G_3.pt"]
    name, found = save_all(tmp_path, dict.fromkeys(names, weights()))
    assert name in names[2:4] and "lacks D_2.pt" in found.warnings[0]


def test_a_final_export_and_a_new_layout_are_pointed_out(tmp_path):
    whole = {"step_10/model.pt": weights(), "step_10/optimizer.pt": OPTIMIZER}
    name, found = save_all(tmp_path, {**whole, "final/model.pt": weights()})
    assert name == "step_10" and "final is newer" in found.warnings[0]
    name, found = save_all(tmp_path, {"step_20/all.pt": {"model": weights(), "optimizer": OPTIMIZER}})
    assert name == "step_20" and any("layout seems to have changed" in line for line in found.warnings)


def test_other_data_is_neither_chosen_nor_read(tmp_path):
    save_all(tmp_path, {"model_5.pt": weights(), "preds_9.pt": {"x": torch.ones(9, 9)}})
    with open(tmp_path / "train_900.bin", "wb") as file:
        file.truncate(1 << 36)
    (tmp_path / "._model_7.pt").write_bytes(b"\0\5\x16\7")
    found = latest(tmp_path)
    assert (found.path, found.passed_over, found.warnings) == (str(tmp_path / "model_5.pt"), {}, [])


def test_with_a_run_a_first_start_is_no_error(tmp_path):
    saves, runs = tmp_path / "saves", tmp_path / "runs"
    assert latest(saves, run=runs).path is None
    path = write("torch", saves)
    found = latest(saves, run=runs)
    assert found.path == str(path) and "holds no run" in found.warnings[0]


def test_a_run_vetoes_a_save_whose_files_are_sound(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, torch\n"
        "from rankwatch.checkpoint import latest\n"
        "model = torch.nn.Linear(4, 4)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "sound = {name: value.clone() for name, value in model.state_dict().items()}\n"
        "for step in range(1, 9):\n"
        "    (model(torch.ones(4)).sum() * (torch.nan if step == 6 else 1)).backward()\n"
        "    optimizer.step()\n"
        "    if step in (2, 8):\n"
        f"        torch.save(sound, f'{tmp_path}/step_{{step}}.pt')\n"
        f"print('while live', latest('{tmp_path}', run=os.environ['RANKWATCH_DIR']).step)\n"
    )
    job = run_job(tmp_path, script)
    assert latest(tmp_path).step == 8 and "while live 2" in job.stdout()
    found = latest(tmp_path, run=job.runs)
    assert (found.step, list(found.passed_over)) == (2, [str(tmp_path / "step_8.pt")])
