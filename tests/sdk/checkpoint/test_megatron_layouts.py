"""Megatron's tracker and rank folders, and one model under many parallel layouts."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from rankwatch.checkpoint import CheckpointError, compare, latest, verify
from rig.checkpoint_samples import only_problem
from rig.megatron_trees import EXPERTS, save, whole_model

TRACKER = "latest_checkpointed_iteration.txt"
LAYOUTS = [
    {"tp": 2},
    {"tp": 4, "style": "fused"},
    {"pp": 2},
    {"pp": 3, "stages": [1, 2, 1]},
    {"pp": 2, "vp": 2},
    {"tp": 2, "pp": 2, "vp": 2, "style": "older"},
    {"tp": 2, "pp": 2, "vocab_size": None, "untie_embeddings_and_output_weights": None},
]
EXPERT_LAYOUTS = [{"ep": 2}, {"ep": 4, "style": "fused"}, {"ep": 2, "tp": 2, "pp": 2, "style": "older"}]


def assert_only_row_that_differs(tmp_path, model, layout, name):
    plain = tmp_path / "whole.safetensors"
    save_file(model, plain)
    single, parallel = save(tmp_path / "single", model), save(tmp_path / "parallel", model, **layout)
    assert verify(parallel).verdict == "valid"
    for other in (single, plain):
        comparison = compare(other, parallel.parent)
        assert comparison.identical
        assert {row.name for row in comparison.tensors} == set(model)

    changed = {**model, name: model[name].clone()}
    changed[name][-1, -1] += 1
    comparison = compare(single, save(tmp_path / "changed", changed, **layout))
    assert [(row.name, row.differing_elements) for row in comparison.tensors if not row.identical] == [
        (name, 1)
    ]
    assert (comparison.differs, comparison.problems, comparison.only_in_a, comparison.only_in_b) == (
        True,
        [],
        [],
        [],
    )


@pytest.mark.parametrize(("gated", "tied"), [(True, True), (False, False)])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_one_model_is_identical_under_every_layout(tmp_path, layout, gated, tied):
    assert_only_row_that_differs(
        tmp_path, whole_model(gated=gated, tied=tied), layout, "decoder.layers.2.mlp.linear_fc1.weight"
    )


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS, ids=str)
def test_experts_get_their_global_numbers(tmp_path, layout):
    name = "decoder.layers.1.mlp.experts.local_experts.3.linear_fc2.weight"
    assert_only_row_that_differs(tmp_path, whole_model(layers=2, experts=EXPERTS), layout, name)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("decoder.layers.0.input_layernorm.weight", "decoder.layers.2.input_layernorm.weight"),
        ("output_layer.weight", "embedding.word_embeddings.weight"),
    ],
)
def test_copies_that_differ_between_ranks_are_a_problem(tmp_path, key, name):
    folder = save(tmp_path / "a", whole_model(), tp=2, pp=2)
    file = folder / "mp_rank_01_001/model_optim_rng.pt"
    state = torch.load(file, weights_only=False)
    state["model"][key][0] += 1
    torch.save(state, file)
    comparison = compare(folder, save(tmp_path / "b", whole_model()))
    assert comparison.differs and only_problem(comparison).tensor == name


@pytest.mark.parametrize("lost", ["mp_rank_00_001", "mp_rank_01_001"])
def test_a_missing_rank_is_named(tmp_path, lost):
    folder = save(tmp_path, whole_model(), tp=2, pp=2)
    shutil.rmtree(folder / lost)
    report = verify(folder)
    assert (report.verdict, report.format) == ("incomplete", "megatron")
    assert only_problem(report).file == f"{lost}/model_optim_rng.pt"
    with pytest.raises(CheckpointError, match=lost):
        compare(folder, folder)


def test_a_rank_from_another_iteration_is_corrupt(tmp_path):
    old, new = (save(tmp_path, whole_model(), tp=2, iteration=iteration) for iteration in (100, 200))
    shutil.copytree(old / "mp_rank_01", new / "mp_rank_01", dirs_exist_ok=True)
    assert verify(new).verdict == "corrupt" and "iteration 100" in only_problem(verify(new)).message


@pytest.fixture
def root(tmp_path):
    for iteration in (90, 100, 200):
        save(tmp_path, whole_model(layers=1), tp=2, iteration=iteration)
    (tmp_path / "iter_0000200/mp_rank_01/model_optim_rng.pt").unlink()
    return tmp_path


@pytest.mark.parametrize("text", [b"100", b"100\r\n", b" 0000100\n\n"])
def test_a_tracker_that_selects_the_newest_good_save_draws_no_warning(root, text):
    (root / TRACKER).write_bytes(text)
    report, found = verify(root), latest(root)
    assert (report.verdict, report.path, report.warnings) == ("valid", str(root / "iter_0000100"), [])
    assert (found.path, found.tracker_selects, found.warnings) == (report.path, report.path, [])


@pytest.mark.parametrize(
    ("text", "verdict", "selects"),
    [
        ("90", "valid", "iter_0000090"),
        ("200", "incomplete", "iter_0000200"),
        ("300", "incomplete", None),
        ("0", "incomplete", None),
        ("", "incomplete", None),
        ("release", "incomplete", None),
        ("2OO", "corrupt", None),
        ("\ufeff100", "corrupt", None),
    ],
)
def test_both_what_the_tracker_selects_and_the_newest_good_save_are_reported(root, text, verdict, selects):
    (root / TRACKER).write_text(text)
    report, found = verify(root), latest(root)
    assert report.verdict == verdict and str(root / "iter_0000100") in report.warnings[0].message
    assert (found.path, found.tracker_selects) == (
        str(root / "iter_0000100"),
        selects and str(root / selects),
    )
    assert TRACKER in found.warnings[0]


@pytest.mark.parametrize("iteration", ["release", 0])
def test_release_and_iteration_zero_are_saves_like_any_other(tmp_path, iteration):
    folder = save(tmp_path, whole_model(layers=1), iteration=iteration)
    assert (verify(tmp_path).verdict, verify(tmp_path).path, latest(tmp_path).path) == (
        "valid",
        str(folder),
        str(folder),
    )
