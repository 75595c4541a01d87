"""A non-finite value is damage or not by what its tensor is."""

import pickle
from math import inf, nan

import numpy as np
import pytest
import torch

from rankwatch.checkpoint import verify
from rig.checkpoint_samples import only_problem, weights, write


def spoiled(*shape, value=nan):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    tensor.view(-1)[1] = value
    return tensor


@pytest.mark.parametrize("kind", ["torch", "legacy torch", "dcp"])
def test_loose_values_beside_a_model_are_warnings_under_any_name(tmp_path, kind):
    loose = {"a": torch.tensor([0.55, nan]), "b": torch.full((64, 3), nan), "c": spoiled(64, value=inf)}
    report = verify(write(kind, tmp_path, {"net": weights(), **loose, "more": {"d": spoiled(96)}}))
    assert report.can_resume
    assert {warning.tensor for warning in report.warnings} == {*loose, "more.d"}


@pytest.mark.parametrize("kind", ["torch", "safetensors", "sharded", "dcp"])
def test_buffers_in_a_model_are_told_by_their_values(tmp_path, kind):
    buffers = {
        "fc.upper": torch.tensor([1, inf, 5]),
        "fc.seen": torch.full((96,), inf),
        "fc.bias": torch.full((8, 8), -inf).triu(1),
        "fc.trail": torch.full((50,), nan),
        "per_class": torch.tensor([0.55, nan, 0.7, 0.1]),
    }
    report = verify(write(kind, tmp_path, {**weights(), **buffers}))
    assert report.ok and {warning.tensor for warning in report.warnings} == set(buffers)


@pytest.mark.parametrize("kind", ["torch", "safetensors", "sharded", "dcp"])
def test_weights_are_corrupt_under_any_name(tmp_path, kind):
    bad = {
        "mask_token": torch.full((1, 1, 64), nan),
        "loss.W": spoiled(64, 7),
        "best.gamma": spoiled(64, value=inf),
        "norm.running_var": torch.full((64,), inf),
        "logit_scale": torch.tensor(nan),
    }
    report = verify(write(kind, tmp_path, {**weights(), **bad}))
    assert (report.verdict, report.weights_load) == ("corrupt", False)
    assert {problem.tensor for problem in report.problems} == set(bad)


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ({"model": weights(), "average": [spoiled(96, 64)]}, "average.0"),
        ({"model": weights(), "prompt": torch.nn.Parameter(spoiled(5))}, "prompt"),
        ({"model": weights(), "o": {"state": {0: {"v": torch.tensor(nan)}}}}, "o.state.0.v"),
        (
            {"p": {"one": {"w": torch.ones(4, 3)}, "two": {"g": spoiled(3) - 9}}, "h": spoiled(9, 1)},
            "p.two.g",
        ),
        ({"theta": spoiled(5)}, "theta"),
    ],
)
def test_weights_and_moments_are_found_outside_a_state_dict(tmp_path, state, name):
    assert only_problem(verify(write("torch", tmp_path, state))).tensor == name


def test_a_file_of_figures_beside_the_weights_is_no_damage(tmp_path):
    write("safetensors", tmp_path)
    torch.save({"curve": torch.full((30, 2), nan)}, tmp_path / "train_results.pt")
    assert verify(tmp_path).can_resume


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", torch.save),
        ("a.pkl", lambda state, path: path.write_bytes(pickle.dumps(state))),
        ("a.npz", lambda state, path: np.savez(path, **state)),
        ("a.npz", lambda state, path: np.savez_compressed(path, **state)),
    ],
)
def test_numpy_arrays_are_judged_like_tensors(tmp_path, name, save):
    state = {"fc.weight": np.ones((4, 3), order="F"), "per_class": np.array([0.55, nan])}
    save(state, tmp_path / name)
    report = verify(tmp_path / name)
    assert report.ok and [warning.tensor for warning in report.warnings] == ["per_class"]

    state["fc.weight"][3, 2] = nan
    save(state, tmp_path / name)
    assert only_problem(verify(tmp_path / name)).tensor == "fc.weight"


def test_arrays_beside_weights_that_cannot_be_read_are_not_the_weights(tmp_path):
    (tmp_path / "model.msgpack").write_bytes(b"\x81" * 64)
    np.savez(tmp_path / "curves.npz", returns=np.full((9, 4), nan))
    assert verify(tmp_path).ok


def test_the_optimizers_state_tells_a_parameter_from_a_buffer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 6))
    model[0].register_buffer("seen", torch.full((6,), nan))
    model.gain = torch.nn.Parameter(torch.tensor([0.55, 0.7]))
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    model.gain.data[0] = nan
    report = verify(write("torch", tmp_path, {"net": model.state_dict(), "opt": optimizer.state_dict()}))
    assert only_problem(report).tensor == "net.gain"
    assert [warning.tensor for warning in report.warnings] == ["net.0.seen"]


def test_figures_that_resemble_weights_are_warnings(tmp_path):
    edges = torch.tensor([-inf, *range(62), inf])
    state = {
        "net": {**weights(), "fc.edges": edges, "fc.r2": torch.tensor([-0.3, nan, 0.5])},
        "weight_history": torch.full((20,), nan),
        "confusion": spoiled(96, 64),
        "errors": {"bias": torch.tensor(nan)},
        "optimizer_stats": {"grad_norm": torch.tensor([1, inf])},
    }
    report = verify(write("torch", tmp_path, state))
    assert report.ok and len(report.warnings) == 6
