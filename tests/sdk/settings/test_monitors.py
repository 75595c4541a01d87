"""The monitors' settings, as users write them."""

import json

import pytest

from rankwatch.settings.halt import HALT
from rankwatch.settings.load import load_settings
from rankwatch.settings.monitors import MONITORED_RANKS, MONITORS, Monitor


def from_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return load_settings({"RANKWATCH_CONFIG": str(tmp_path / name)})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.json",
            '{"rank": 3, "monitors": {"module": {"targets": ["attn"], "ops": ["norm"]}, "cc": false}}',
        ),
        ("a.toml", 'rank = [3]\r\n[monitors.Module]\r\ntargets = "attn"\r\nops = ["NORM"]\r\n'),
        ("a.yaml", "rank: '3'\nmonitors:\n  module: {targets: [attn], ops: norm}\n  param: {enabled: no}\n"),
    ],
)
def test_every_format_gives_the_same_settings(tmp_path, name, text):
    settings = from_file(tmp_path, name, text)

    assert settings.problems == []
    assert settings[MONITORED_RANKS] == (3,)
    assert settings[MONITORS] == {"module": Monitor(targets=("attn",), statistics=("norm",))}


def test_variables_name_monitors_in_a_list_or_as_json():
    def names(value):
        return list(load_settings({"RANKWATCH_MONITORS": value})[MONITORS])

    assert (
        names(" Module, weight-grad,")
        == names('{"module": {}, "weight_grad": true}')
        == ["module", "weight_grad"]
    )
    assert len(names("ALL")) == 5


def test_msprobes_options_of_single_monitors_are_taken(tmp_path):
    monitors = {
        "cc": {
            "enabled": True,
            "cc_codeline": ["src/train.py[23]"],
            "cc_pre_hook": True,
            "module_ranks": [1],
        },
        "weight_grad": {"enabled": True, "eps": 1e-8, "monitor_mbs_grad": True, "grad_acc_steps": 4},
        "optimizer": {"enabled": True, "mv_distribution": False},
    }
    settings = from_file(tmp_path, "a.json", json.dumps({"monitors": monitors}))

    assert settings[MONITORS] == {
        "cc": Monitor(targets=("train.py:23",), ranks=(1,)),
        "weight_grad": Monitor(per_micro_batch=True),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"start_stpe": 3}, "unknown key 'start_stpe'; the nearest known one is 'start_step'"),
        (
            {"monitors": {"weight_grads": {}}},
            "unknown monitor 'weight_grads'; the nearest known one is 'weight_grad'",
        ),
        (
            {"monitors": {"module": {"target": []}}},
            "module: unknown key 'target'; the nearest known one is 'targets'",
        ),
        (
            {"monitors": {"param": {"ops": ["nan"]}}},
            "param: unknown op 'nan'; the nearest known one is 'nans'",
        ),
        ({"monitors": {"param": {"targets": [[]]}}}, "param: expected text"),
        ({"rank": [-1]}, "rank: expected a rank, or a list of ranks"),
        ({"format": "tensorboard"}, "format: expected csv"),
        ({"halt": "warning"}, "halt: expected critical, critical,hang or off"),
        ({"replay_percent": 101}, "replay_percent: expected a number from 0 to 100"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    (problem,) = from_file(tmp_path, "a.json", json.dumps(content)).problems

    assert problem.endswith(message)


def test_a_yaml_file_whose_aliases_expand_without_end_is_refused(tmp_path):
    (problem,) = from_file(tmp_path, "a.yaml", "rank: &again [*again, *again]").problems

    assert problem.endswith("its aliases expand to over a million values")


def test_yamls_bare_off_switches_halt_off(tmp_path):
    settings = from_file(tmp_path, "a.yaml", "halt: off\n")

    assert (settings[HALT], settings.problems) == (False, [])


@pytest.mark.parametrize(
    ("target", "matches"),
    [("layers.1", True), ("layers.?.fc", False), ("*.fc", True), ("layers.[2-9]*", False)],
)
def test_a_target_is_a_part_of_the_name_or_a_pattern_for_all_of_it(target, matches):
    assert Monitor(targets=(target,)).matches("layers.12.fc") is matches
