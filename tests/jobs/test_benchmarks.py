"""Short forms of the healthy recipes and of the fault campaign."""

import math

import pytest
from benchmarks.detection.campaign import run_campaign
from benchmarks.healthy import PRETRAINED, RECIPES, WITH_FRAMEWORKS, start_recipe

from rankwatch.schema.records import Coverage


@pytest.mark.parametrize(
    "name", [*RECIPES, *(pytest.param(name, marks=pytest.mark.frameworks) for name in WITH_FRAMEWORKS)]
)
def test_a_healthy_recipe_gives_no_alarm(tmp_path, name):
    steps = 6 if name == PRETRAINED else 48
    job = start_recipe(tmp_path, name, steps, RANKWATCH_REPLAY_PERCENT=25).wait()

    assert len(job.result()) == steps and math.isfinite(job.result()[-1])
    assert job.records(Coverage)[-1].checked["weights"] == steps
    assert job.alarms() == []


def test_at_interval_1_every_flip_in_weights_state_and_recomputed_outputs_is_caught(tmp_path):
    sites = ("weight", "optimizer state", "recomputed activation")
    strikes = [(None, 0), *((site, bit) for site in sites for bit in range(16))]

    control, *results = run_campaign(tmp_path, "bfloat16", strikes, interval=1)

    assert control.alarm is None
    assert [result for result in results if not result.names_the_rank or result.delay] == []
