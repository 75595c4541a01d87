"""What counts as the same setting and the same value, and how differences are shown."""

import csv
import json

import openpyxl
import pytest

from rankwatch_agent.analysis.diff.explain import Side, explain
from rankwatch_agent.analysis.diff.output import write_spreadsheet
from rig import clean_env, cli


def explained(a, b):
    return explain(Side("a", {0: a}), Side("b", {0: b}))


def differing(a, b):
    return [each.name for each in explained(a, b).differences]


@pytest.mark.parametrize(
    ("name", "alias"),
    [
        ("learning_rate", "lr"),
        ("batch_size", "bs"),
        ("weight_decay", "wd"),
        ("epochs", "num_epochs"),
        ("dropout", "drop_rate"),
        ("learning_rate", "train.optimizer.Learning-Rate"),
        ("weight_decay", "weightDecay"),
    ],
)
def test_aliases_are_one_setting_wherever_they_stand(name, alias):
    assert differing({"file a.yaml": {name: 2}}, {"arguments": {alias: "2.0"}}) == []
    assert differing({"file a.yaml": {name: 2}}, {"arguments": {alias: "3"}}) == [name]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("1e-3", 0.001, True),
        ("1_000", 1e3, True),
        ("True", "1", True),
        ("off", False, True),
        ("0.9,0.95", [0.9, 0.95], True),
        ("(0.9, 0.95)", ["0.9", ".95"], True),
        ("bf16", "torch.bfloat16", True),
        ("AdamW", "adamw", True),
        ("NaN", float("nan"), True),
        ("-Infinity", float("-inf"), True),
        ("runs/2026-01-05_10-30-00/x", "runs/2026-02-07_11-00-59/x", True),
        ("/data/A", "/data/a", False),
        ("data/2026-01-05", "data/2026-01-06", False),
        (2**53 + 1, str(2**53), False),
        ([1, 2], [2, 1], False),
        (0, None, False),
    ],
)
def test_values(a, b, same):
    assert (differing({"arguments": {"x": a}}, {"arguments": {"x": b}}) == []) == same


def test_a_timestamp_counts_in_the_path_of_an_input():
    names = ["resume_from_checkpoint", "train_data", "checkpoint_dir"]
    a, b = ({"arguments": dict.fromkeys(names, f"outputs/2026-01-05/10-30-0{n}/last")} for n in (1, 2))
    assert sorted(differing(a, b)) == ["resume_from_checkpoint", "train_data"]


def test_unset_equals_its_known_default():
    ours = {"variables": {"CUDA_LAUNCH_BLOCKING": "0", "NCCL_P2P_DISABLE": "1"}, "arguments": {"fp16": False}}
    assert differing(ours, {"variables": {}, "arguments": {}}) == ["NCCL_P2P_DISABLE"]


def test_gpu_and_npu_twins_are_paired():
    gpu = {
        "NCCL_ALGO": "Ring",
        "CUDA_LAUNCH_BLOCKING": "1",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "NCCL_BUFFSIZE": "2097152",
    }
    npu = {
        "HCCL_ALGO": "ring",
        "ASCEND_LAUNCH_BLOCKING": "1",
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
        "HCCL_BUFFSIZE": "2",
    }
    assert differing({"variables": gpu}, {"variables": npu}) == []
    assert differing({"variables": gpu}, {"variables": npu | {"HCCL_ALGO": "H-D_R"}}) == [
        "NCCL_ALGO / HCCL_ALGO"
    ]


def test_settings_that_only_share_a_last_name_stay_apart():
    a = {"file a.json": {"fp16.enabled": True, "encoder.dropout": 0.1}}
    b = {"file b.json": {"bf16.enabled": True, "decoder.dropout": 0.1}}
    assert sorted(differing(a, b)) == ["bf16.enabled", "decoder.dropout", "encoder.dropout", "fp16.enabled"]


def test_an_argument_overrules_the_file_that_both_share():
    shared = {"file c.yaml": {"dropout": 0.1}}
    assert differing(shared | {"arguments": {"dropout": "0.2"}}, shared | {"arguments": {}}) == ["dropout"]
    assert differing(shared | {"arguments": {"dropout": "0.1"}}, shared | {"arguments": {}}) == []


def test_a_flag_on_one_side_counts_unless_the_other_has_it_in_effect():
    live = {"optimizer": {"weight_decay": [0.1, 0.0]}, "model": {"dropout": None}, "arguments": {}}
    assert differing(live | {"arguments": {"wd": "0.1", "dropout": "0.3"}}, live) == ["dropout"]


def test_two_spellings_in_one_file_are_both_compared():
    a, b = ({f"file {size}.yaml": {"train.batch_size": size, "data.batch_size": 8}} for size in (1, 2))
    assert differing(a, b) == ["batch_size"]


def test_noise_is_hidden_and_its_look_alikes_are_not():
    noise = ["master_port", "pid", "start_time", "output_dir", "node_rank", "wandb.name", "run_name"]
    real = [
        "lora_rank",
        "lora.rank",
        "rank",
        "task_name",
        "data_path",
        "transport",
        "max_time",
        "save_steps",
        "data.root",
        "hidden",
    ]
    a, b = ({"arguments": dict.fromkeys(noise + real, value)} for value in (1, 2))
    assert sorted(differing(a, b)) == sorted(real)


def test_the_likeliest_cause_is_first():
    def environment(n):
        return {
            "packages": {"tqdm": f"4.{n}", "torch": f"2.1{'0' * n}"},
            "variables": {"NCCL_IB_TIMEOUT": n, "NCCL_ALGO": n},
            "file c.yaml": {"lr": n, "seed": n},
        }

    assert differing(environment(0), environment(1)) == [
        *("seed", "learning_rate", "NCCL_ALGO", "torch", "NCCL_IB_TIMEOUT", "tqdm")
    ]


def test_what_only_one_side_looked_at_is_named_and_not_counted():
    result = explained({"optimizer": {"eps": 1e-8}, "variables": {}}, {"variables": {}})
    assert result.differences == []
    assert result.notes == ["not compared, since only A has them: optimizer"]


def test_spreadsheets_keep_formulas_as_text(tmp_path):
    result = explained({"arguments": {"x": "=1+1"}}, {"arguments": {"x": "a\x1b[2J"}})
    write_spreadsheet(tmp_path / "d.csv", result, everything=False)
    write_spreadsheet(tmp_path / "d.xlsx", result, everything=False)

    rows = list(csv.reader((tmp_path / "d.csv").read_text("utf-8-sig").splitlines()))
    assert rows[1][:3] == ["x", "'=1+1", "a\\x1b[2J"]
    cell = openpyxl.load_workbook(tmp_path / "d.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_snapshots_from_the_command_line(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: {lr: 1e-3}\nlimit: .inf\n")
    (tmp_path / "b.sh").write_text("export NCCL_ALGO=Tree\npython t.py --learning-rate 0.001 --limit inf\n")
    cli("snapshot", "-o", "a.json", "a.yaml", cwd=tmp_path, env=clean_env(NCCL_ALGO="Ring"))
    cli("snapshot", "-o", "b.json", "b.sh", cwd=tmp_path, env=clean_env(NCCL_ALGO="Ring"))

    done = cli("diff", "a.json", "b.json", "--json", cwd=tmp_path)

    assert done.returncode == 1
    assert [(each["name"], each["a"], each["b"]) for each in json.loads(done.stdout)["differences"]] == [
        ("NCCL_ALGO", "Ring", "Tree")
    ]
    refused = cli("snapshot", "-o", "a.yaml", "b.sh", cwd=tmp_path)
    assert (refused.returncode, (tmp_path / "a.yaml").read_text()[:9]) == (2, "optimizer")
