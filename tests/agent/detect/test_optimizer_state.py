"""State that no gradients could have produced is reported; loading and resetting it are not."""

import numpy as np
import pytest

from rankwatch.schema.integrity import MOMENT_BOUND
from rankwatch.schema.tensors import STATE_BEFORE
from rig.simulated import SimulatedJob, summary


def test_a_negative_second_moment_is_critical_once():
    job = SimulatedJob()
    for step in range(3):
        job.table(STATE_BEFORE, step, {"w:exp_avg": [-1.0, 1.0], "w:exp_avg_sq": [-0.5 * step, 1.0]})
        job.step(step)

    assert [summary(each) for each in job.findings()] == [
        ("optimizer_state", "critical", 1, [0], "w:exp_avg_sq")
    ]


def test_quantised_state_may_be_negative():
    job = SimulatedJob()
    job.table(STATE_BEFORE, 0, {"w:exp_avg_sq": np.array([-100, 3], np.int8)})

    assert job.findings() == []


@pytest.mark.parametrize(
    ("counts", "suspect"),
    [
        pytest.param([40, 108, 108], "a:step", id="one went back"),
        pytest.param([1e-30, 108, 108], "a:step", id="one lost an exponent bit"),
        pytest.param([40, 40, 40], None, id="an earlier state was loaded"),
        pytest.param([40, 40, 108], None, id="one of two optimizers was loaded"),
        pytest.param([3, 108, 108], None, id="one was reset"),
        pytest.param([100, 108, 108], None, id="one got no gradient"),
    ],
)
def test_step_counters(counts, suspect):
    job = SimulatedJob()
    for step, values in ((100, [100] * 3), (108, counts)):
        job.table(
            STATE_BEFORE, step, {f"{name}:step": [value] for name, value in zip("abc", values, strict=True)}
        )
        job.step(step)

    assert [each.tensor for each in job.findings()] == ([suspect] if suspect else [])


@pytest.mark.parametrize(
    ("ratios", "steps"),
    [
        pytest.param([0.4, -900.0, 900.0], [1], id="left the bound"),
        pytest.param([0.4, 1.3, 0.9], [], id="rounding"),
        pytest.param([5.0, 4.0, 0.9], [], id="loaded from a run with other betas"),
    ],
)
def test_adams_bound(ratios, steps):
    job = SimulatedJob()
    for step, ratio in enumerate(ratios):
        job.table(MOMENT_BOUND, step, {"w": [0.1, ratio]})
        job.step(step)

    assert [each.step for each in job.findings()] == steps
