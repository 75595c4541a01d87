"""A NaN is one finding, which names the rank, and the module where activations are watched."""

from math import inf, nan

import pytest

from rankwatch.schema.integrity import LOCAL_GRADIENT
from rankwatch.schema.monitors import (
    MODULE_INPUT,
    MODULE_INPUT_GRADIENT,
    MODULE_OUTPUT,
    MODULE_OUTPUT_GRADIENT,
)
from rankwatch.schema.tensors import GRADIENT, STATE_BEFORE, WEIGHT_BEFORE
from rig.simulated import SimulatedJob, summary


def test_evidence_from_before_the_reduction_names_the_origin():
    job = SimulatedJob(ranks=3)
    job.table(LOCAL_GRADIENT, 5, {"head.weight": [1.0], "fc.weight": [nan]}, rank=2)
    for rank in range(3):
        job.table(GRADIENT, 5, {"fc.weight": [nan]}, rank)
    job.step(5, loss=1.0)
    for step in range(6, 30):
        job.step(step, loss=nan, non_finite_local_gradient="stem.bias")

    assert [summary(each) for each in job.findings()] == [("non_finite", "critical", 5, [2], "fc.weight")]


def test_a_loss_alone_is_a_warning_until_gradients_follow():
    job = SimulatedJob()
    job.step(0, loss=nan)
    job.step(1, loss=nan, non_finite_local_gradient="w")

    assert [(each.severity, each.step) for each in job.findings()] == [("warning", 0), ("critical", 1)]


def test_a_skipped_step_excuses_gradients_but_not_weights_or_state():
    job = SimulatedJob()
    job.table(GRADIENT, 0, {"w": [inf]})
    job.step(0, loss=inf, non_finite_local_gradient="w", skipped=True)
    assert job.engine.findings == []

    job.table(STATE_BEFORE, 1, {"w:exp_avg": [nan]})
    job.step(1, skipped=True)
    assert [summary(each) for each in job.alarms()] == [("non_finite", "critical", 1, [0], "w:exp_avg")]


def test_an_overflow_that_a_scaler_let_pass_is_in_a_gradient_that_no_optimizer_applies():
    job = SimulatedJob()
    for step in range(3):
        job.step(step, loss=1.0, loss_scale=1024.0, non_finite_local_gradient="backbone.bias")

    assert job.findings() == []


def test_masks_and_norms_that_overflow_are_no_fault():
    job = SimulatedJob()
    for step in range(3):
        job.table(WEIGHT_BEFORE, step, {"mask": [0, -inf], "huge": [3e38, 3e38]})
        job.table(MODULE_OUTPUT, step, {"masking:output0": [0, -inf]})
        job.step(step, loss=1.0, gradient_norm=inf)

    assert job.findings() == []


@pytest.mark.parametrize(
    ("given", "gave", "module", "produced"),
    [
        (["head"], ["block.fc", "block", "head", "Net"], "block.fc", True),
        (["Net", "stem", "head"], ["stem", "head", "Net"], "Net", False),
        (["head"], ["head", "Net"], "head", False),
    ],
)
def test_the_first_module_with_a_nan_is_named(given, gave, module, produced):
    job = SimulatedJob(ranks=2)
    job.table(MODULE_INPUT, 3, {f"{name}:input0": [nan] for name in given}, rank=1)
    job.table(MODULE_OUTPUT, 3, {f"{name}:output0": [nan] for name in gave}, rank=1)
    job.step(3, loss=[1.0, nan], non_finite_local_gradient=[None, "stem.bias"])

    (finding,) = job.findings()
    assert summary(finding) == ("non_finite", "critical", 3, [1], module)
    assert finding.evidence["produced_there"] is produced


def test_a_nan_born_in_backward_names_the_innermost_module_that_made_it():
    job = SimulatedJob()
    job.table(MODULE_INPUT_GRADIENT, 3, {"block:input0": [nan], "block.root:input0": [nan]})
    job.table(MODULE_OUTPUT_GRADIENT, 3, {"stem:output0": [nan]})
    job.step(3, loss=1.0, non_finite_local_gradient="stem.bias")

    (finding,) = job.findings()
    assert finding.tensor == "block.root"
    assert "the backward of block.root is the first to produce a NaN" in finding.message
