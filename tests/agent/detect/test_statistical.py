"""Spikes, outliers and limits are warnings at most, and the ordinary course of training gives none."""

import math
import random

import numpy as np
import pytest

from rankwatch.schema.integrity import Limits, LocalGradientNorm
from rankwatch.schema.monitors import MODULE_INPUT
from rankwatch.schema.tensors import WEIGHT_BEFORE
from rig.simulated import SimulatedJob, summary


def train(course, field="loss", ranks=1, stages=1, steps=300, noise=0.02):
    """`course(step, rank)` is the value without noise."""
    job, chance = SimulatedJob(ranks, stages), random.Random(0)
    for step in range(steps):
        job.step(
            step, **{field: [course(step, rank) * chance.lognormvariate(0, noise) for rank in range(ranks)]}
        )
    return job


@pytest.mark.parametrize(
    ("field", "height", "length"),
    [("loss", 1.5, 5), ("loss", 4, 1), ("gradient_norm", 8, 4), ("gradient_norm", 50, 1)],
)
def test_a_spike_is_one_warning_at_its_first_step(field, height, length):
    (finding,) = train(lambda step, _: 2 * (height if 200 <= step < 200 + length else 1), field).findings()

    assert summary(finding) == ("spike", "warning", 200, [0], None)
    assert finding.evidence["readings"] == length


def test_a_spike_in_one_ranks_loss_names_that_rank():
    (finding,) = train(lambda step, rank: 50 if (step, rank) == (99, 2) else 2, ranks=4).findings()

    assert finding.ranks == [2]


@pytest.mark.parametrize("steps", [210, 300], ids=["until the end", "for good"])
def test_a_divergence_is_a_warning_though_it_never_comes_back(steps):
    (finding,) = train(lambda step, _: 2 if step < 200 else 900, steps=steps).findings()

    assert (finding.severity, finding.step, finding.evidence["came_back"]) == ("warning", 200, False)


@pytest.mark.parametrize(
    ("field", "course"),
    [
        pytest.param("loss", lambda step: 2 + 8 * math.exp(-step / 20), id="falling loss"),
        pytest.param("loss", lambda step: 2 if step < 200 else 3.5, id="new data"),
        pytest.param("loss", lambda step: 3.5 if step % 50 == 49 else 2, id="short last batch"),
        pytest.param("loss", lambda step: 9 if step == 200 else -1 if step == 3 else 0.1, id="policy loss"),
        pytest.param("gradient_norm", lambda step: 1e-3 * (1 + step) ** 2, id="warm-up"),
        pytest.param("gradient_norm", lambda step: 100 if step == 5 else 1, id="first steps"),
        pytest.param("gradient_norm", lambda step: 3 if step == 200 else 1, id="small rise"),
    ],
)
def test_ordinary_courses_give_no_spike_and_at_most_one_note(field, course):
    job = train(lambda step, _: course(step), field)

    assert job.alarms() == []
    assert len(job.findings()) <= 1


def test_noise_with_a_long_tail_is_no_spike():
    assert train(lambda *_: 1, "gradient_norm", steps=3000, noise=1.0).findings() == []


def test_an_outlier_names_its_rank_and_takes_the_spike_as_its_symptom():
    job = SimulatedJob(ranks=3)
    for step in range(60):
        leap = 1000 if step == 50 else 1
        for rank in range(3):
            job.send(LocalGradientNorm(step=step, norm=leap if rank == 1 else 1, largest="fc.weight"), rank)
        job.step(step, local_gradient_norm=[0.1, 0.1 * leap, 0.1], gradient_norm=leap)

    (finding,) = job.findings()
    assert summary(finding) == ("gradient_outlier", "warning", 50, [1], "fc.weight")
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["spike"]


@pytest.mark.parametrize(
    ("course", "stages", "suspects"),
    [
        pytest.param(lambda step, rank: 99 if (step, rank) == (50, 1) else 1, 1, [[1]], id="outlier"),
        pytest.param(lambda step, rank: 99 if rank == 1 else 1, 1, [], id="uneven data"),
        pytest.param(
            lambda step, rank: 0.01 if rank == 1 and step != 50 else 1, 1, [], id="a small rank's turn"
        ),
        pytest.param(lambda step, rank: 99 if step == 50 else 1, 1, [], id="all ranks at once"),
        pytest.param(lambda step, rank: 99 if (step, rank) == (50, 1) else 1, 2, [], id="another stage"),
    ],
)
def test_an_outlier_must_depart_from_both_its_history_and_its_peers(course, stages, suspects):
    job = train(course, "local_gradient_norm", ranks=2, stages=stages, steps=60)

    assert [finding.ranks for finding in job.findings()] == suspects


def test_a_limit_on_the_norm_holds_from_the_first_step_and_staying_beyond_it_is_one_finding():
    job = SimulatedJob(ranks=2)
    for rank in range(2):
        job.send(Limits(gradient_norm=10.0), rank)
    for step, norm in enumerate([9.0, 11.0, 12.0, 3.0, 11.0]):
        job.step(step, gradient_norm=norm)

    (finding,) = job.findings()
    assert (finding.kind, finding.step, finding.evidence["value"]) == ("spike", 1, 11.0)


def test_a_limit_on_magnitude_names_the_tensor():
    job = SimulatedJob()
    job.send(Limits(magnitude=100.0))
    job.table(WEIGHT_BEFORE, 0, {"a": [99.0, -99.0], "b": [1.0, -101.0]})
    job.step(0)

    assert [summary(each) for each in job.findings()] == [("spike", "warning", 0, [0], "b")]


def test_token_ids_and_attention_masks_are_not_held_to_the_limit_on_magnitude():
    job = SimulatedJob()
    job.send(Limits(magnitude=100.0))
    inputs = {f"mask{bits}": np.array([0, np.finfo(f"float{bits}").min], f"float{bits}") for bits in (16, 32)}
    job.table(MODULE_INPUT, 0, {"ids": np.array([50256]), **inputs, "hidden": [-101.0]})
    job.step(0)

    assert [summary(each) for each in job.findings()] == [("spike", "warning", 0, [0], "hidden")]
