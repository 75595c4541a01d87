"""Spikes against the courses that healthy jobs take."""

import math
import random

import pytest

from rig.simulated import SimulatedJob


def alarms(course, steps=600):
    job = SimulatedJob()
    for step in range(steps):
        job.step(step, **course(step))
    return [(each.kind, each.step) for each in job.alarms()]


def sparse_rewards(chance, share, idle, loss):
    norm = (1 if chance.random() < share else idle) * chance.lognormvariate(0, 0.5)
    return {"gradient_norm": norm, "loss": loss}


@pytest.mark.parametrize("share", [0.01, 0.1, 0.4])
@pytest.mark.parametrize(("idle", "loss"), [(0, 0.0), (1e-7, None), (2e-3, 1e-4), (0.03, 0.0)])
def test_sparse_rewards_are_quiet(share, idle, loss):
    chance = random.Random(1)

    assert alarms(lambda _: sparse_rewards(chance, share, idle, loss)) == []


def test_a_true_spike_among_sparse_rewards_is_a_warning():
    chance = random.Random(1)

    def course(step):
        return {"gradient_norm": 300.0} if step == 400 else sparse_rewards(chance, 0.1, 1e-5, 0.0)

    assert alarms(course) == [("spike", 400)]


@pytest.mark.parametrize("at", [70, 400], ids=["while it falls", "after a small leap"])
def test_a_step_that_more_than_doubles_the_loss_is_a_warning(at):
    chance = random.Random(1)

    def course(step):
        usual = (3.1 + 7 * math.exp(-step / 20)) * chance.lognormvariate(0, 0.02)
        return {"loss": {300: 4.4, at: 7.3}.get(step, usual)}

    assert alarms(course) == [("spike", at)]


@pytest.mark.parametrize(
    ("samples", "loss", "is_alarm"), [(3, 2.3, False), (3, 4.0, False), (3, 30.0, True), (32, 2.3, True)]
)
def test_the_mean_of_a_short_last_batch_may_stray_further(samples, loss, is_alarm):
    chance = random.Random(1)

    def course(step):
        usual = {"loss": 1.08 * chance.lognormvariate(0, 0.05), "samples": 32}
        return {"loss": loss, "samples": samples} if step == 400 else usual

    assert alarms(course) == [("spike", 400)] * is_alarm


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.5])
def test_a_noisy_falling_loss_is_quiet(noise):
    chance = random.Random(2)

    def course(step):
        return {"loss": (2 + 8 * math.exp(-step / 50)) * chance.lognormvariate(0, noise)}

    assert alarms(course, steps=2000) == []
