"""Comparing two checkpoints."""

import argparse
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rankwatch.checkpoint import CheckpointError, compare, reading
from rig.checkpoint_samples import WRITERS, cut, weights, write


def compare_states(tmp_path, one, other, **options):
    return compare(write("torch", tmp_path / "a", one), write("torch", tmp_path / "b", other), **options)


@pytest.mark.parametrize("kind", WRITERS)
def test_the_same_weights_are_identical_in_every_format(tmp_path, kind):
    comparison = compare(write("safetensors", tmp_path / "a"), write(kind, tmp_path / "b"))
    assert comparison.identical and {row.name for row in comparison.tensors} == set(weights())


@pytest.mark.parametrize("block_elements", [50, 1 << 20])
def test_the_figures_are_those_that_torch_computes(tmp_path, monkeypatch, block_elements):
    monkeypatch.setattr(reading, "BLOCK_ELEMENTS", block_elements)
    one, other = weights(0), weights(1)
    for row in compare_states(tmp_path, one, other).tensors:
        left, right = one[row.name].double().flatten(), other[row.name].double().flatten()
        assert (row.elements, row.shapes[0], row.identical) == (left.numel(), one[row.name].shape, False)
        assert row.l2 == pytest.approx(torch.dist(left, right).item(), rel=1e-12)
        assert row.cosine == pytest.approx(torch.cosine_similarity(left, right, 0).item(), rel=1e-9)
        assert row.max_abs_diff == (left - right).abs().max().item()


@pytest.mark.parametrize("span_bytes", [64, 1 << 25])
def test_views_are_compared_by_their_values_and_not_their_storage(tmp_path, monkeypatch, span_bytes):
    monkeypatch.setattr(reading, "_MAX_SPAN_BYTES", span_bytes)
    monkeypatch.setattr(reading, "BLOCK_ELEMENTS", 40)
    base = torch.randn(6, 7, 8)
    views = {
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1::2, 2:, 3],
        "repeated": base[0, 0].expand(3, 8),
        "one": base[5, 6, 7],
        "none": base[:0],
    }
    assert compare_states(
        tmp_path,
        views,
        {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()},
    ).identical


def test_the_tolerance_is_the_largest_difference_that_does_not_count(tmp_path):
    one, other = {"w": torch.zeros(5)}, {"w": torch.tensor([0, 0, 0.25, 0, 0])}
    assert [compare_states(tmp_path, one, other, tolerance=limit).differs for limit in (0, 0.2, 0.25)] == [
        True,
        True,
        False,
    ]
    with pytest.raises(CheckpointError, match="tolerance"):
        compare_states(tmp_path, one, other, tolerance=math.nan)


@pytest.mark.parametrize(
    ("one", "other", "identical", "largest"),
    [
        (torch.tensor([1, math.nan, math.inf]), torch.tensor([1, math.nan, math.inf]), True, 0),
        (torch.tensor([1, math.nan]), torch.tensor([1.0, 2.0]), False, math.inf),
        (torch.tensor([2, -math.inf]), torch.tensor([1, -math.inf]), False, 1),
        (torch.tensor([0.0]), torch.tensor([-0.0]), False, 0),
        (torch.tensor([1.5]), torch.tensor([1.5]).bfloat16(), False, 0),
        (torch.tensor([2**62]), torch.tensor([2**62 + 1]), False, 1),
        (
            torch.tensor([1e300], dtype=torch.float64),
            torch.tensor([-1e300], dtype=torch.float64),
            False,
            2e300,
        ),
        (torch.tensor([3 + 4j]), torch.tensor([0j]), False, 5),
        (torch.tensor([True]), torch.tensor([False]), False, 1),
        (torch.tensor([1.0]).to(torch.float8_e4m3fn), torch.tensor([1.25]), False, 0.25),
        (torch.ones(2, 3), torch.ones(3, 2), False, None),
    ],
)
def test_awkward_values(tmp_path, one, other, identical, largest):
    comparison = compare_states(tmp_path, {"w": one}, {"w": other})
    (row,) = comparison.tensors
    assert (row.identical, row.max_abs_diff, comparison.differs) == (identical, largest, largest != 0)
    json.dumps(comparison.to_json(), allow_nan=False)


def test_tensors_on_one_side_only_are_listed_and_count_at_any_tolerance(tmp_path):
    comparison = compare_states(
        tmp_path, {**weights(), "old": torch.ones(1)}, {**weights(), "new": torch.ones(1)}, tolerance=9
    )
    assert (comparison.only_in_a, comparison.only_in_b, comparison.differs) == (["old"], ["new"], True)


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_training_checkpoint_is_compared_with_exported_weights(tmp_path, key, wrapper):
    exported = {f"model.{name}": tensor for name, tensor in weights().items()}
    training = {
        key: {wrapper + name: tensor for name, tensor in exported.items()},
        "optimizer": {"exp_avg": torch.ones(2)},
    }
    comparison = compare_states(tmp_path, training, exported)
    assert comparison.identical and len(comparison.tensors) == 4
    assert "1 tensor outside it left out" in comparison.notes[0]


def test_two_training_checkpoints_are_compared_whole(tmp_path):
    one, other = (
        {"model": weights(), "optimizer": {"exp_avg": torch.full((2,), value)}} for value in (1.0, 2.0)
    )
    assert [row.name for row in compare_states(tmp_path, one, other).tensors if not row.identical] == [
        "optimizer.exp_avg"
    ]


def test_other_formats_are_compared_file_by_file(tmp_path):
    for folder, content in (("a", b"abc"), ("b", b"abd")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "same").write_bytes(b"1234")
        (tmp_path / folder / "changed").write_bytes(content)
    assert {row.name: row.identical for row in compare(tmp_path / "a", tmp_path / "b").tensors} == {
        "changed": False,
        "same": True,
    }


def test_a_truncated_checkpoint_cannot_be_compared(tmp_path):
    path = write("safetensors", tmp_path)
    cut(path, -1)
    with pytest.raises(CheckpointError, match="incomplete"):
        compare(path, write("torch", tmp_path))


@pytest.mark.parametrize("kind", ["torch", "legacy torch", "dcp"])
def test_arrays_and_other_values_are_compared(tmp_path, kind):
    def state(at):
        values = {
            "array": np.array([[1, 2], [3, 200 + at]], np.float32).T,
            "number": np.float64(at),
            "words": np.array(["a", str(at)]),
            "step": at,
            "blob": bytes([at]),
            "args": argparse.Namespace(name=str(at)),
        }
        return {**weights(), **values, "same": np.arange(3)}

    one, again, other = (
        write(kind, tmp_path / name, state(at)) for name, at in zip("abc", (1, 1, 2), strict=True)
    )
    assert compare(one, again).identical
    comparison = compare(one, other)
    gaps = {row.name: row.max_abs_diff for row in comparison.tensors if not row.identical}
    assert gaps == {"array": 1, "number": 1, "step": 1, "words": None, "blob": None, "args.name": None}
    assert comparison.differs and "step is 1 in A and 2 in B" in comparison.notes


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor_s_scale_and_a_header_s_metadata_are_compared(tmp_path):
    for at in (1, 2):
        torch.save(
            {"q": torch.quantize_per_tensor(torch.zeros(3), at, 0, torch.qint8)}, tmp_path / f"{at}.pt"
        )
        save_file(weights(), tmp_path / f"{at}.safetensors", {"step": str(at)})
    for ending in ("pt", "safetensors"):
        assert compare(tmp_path / f"1.{ending}", tmp_path / f"2.{ending}").differs


def test_files_beside_the_weights_are_compared_or_named(tmp_path):
    for at in (1, 2):
        write("safetensors", tmp_path / str(at))
        torch.save({"exp_avg": torch.full((2,), at)}, tmp_path / f"{at}/optimizer.pt")
    assert compare(tmp_path / "1", tmp_path / "2").differs
    (tmp_path / "2/optimizer.pt").unlink()
    assert "not compared: optimizer.pt" in compare(tmp_path / "1", tmp_path / "2").notes[0]
